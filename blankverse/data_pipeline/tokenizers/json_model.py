"""A tokenizer backed by a Hugging Face `tokenizer.json`: WordPiece, byte-level BPE, unigram or any other pipeline."""

import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, models, pre_tokenizers

from blankverse.data_pipeline.tokenizers.tokenizer import (
    ROLES,
    Framing,
    Ids,
    Offsets,
    Template,
    Tokenizer,
    candidate_texts,
    is_fim_token,
)
from blankverse.storage.files import json_bytes

BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
# Byte-level BPE writes a visible byte as its Latin-1 character, and the others as the characters from U+0100 on.
_CHARACTER_TO_BYTE = dict(enumerate((byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()), 256))


class JsonTokenizer(Tokenizer):
    def __init__(self, text: str, roles: Mapping[str, str], settings: Mapping[str, Any]) -> None:
        self.text, self.roles = text, dict(roles)
        self.settings = dict(settings)
        self._pipeline = self.pipeline()
        self._pipeline.encode_special_tokens = True
        added = sorted(self._pipeline.get_added_tokens_decoder().items())
        self.special = {token.content: index for index, token in added if token.special}

    @classmethod
    def from_pipeline(
        cls, pipeline: tokenizers.Tokenizer, roles: Mapping[str, str], settings: Mapping[str, Any]
    ) -> Self:
        """Wrap a pipeline for use on a corpus: no truncation, padding or dropout, and no special tokens from text."""
        pipeline.no_truncation()
        pipeline.no_padding()
        if isinstance(pipeline.model, models.BPE):
            pipeline.model.dropout = None
        tokenizer = cls(pipeline.to_str(), roles, settings)
        encoded = tokenizer.encode_all(list(tokenizer.special))
        # A unigram vocabulary lists its special tokens as pieces, so their literal text would match them.
        matched = [
            text
            for (text, index), ids in zip(tokenizer.special.items(), encoded, strict=True)
            if index in ids and len(text) > 1 and (text != tokenizer.special_text("unk") or len(ids) <= 2)
        ]
        # In a word-level vocabulary, a literal <unk> in a corpus is one unknown word, and splitting it would make two.
        if not matched or (matched == [tokenizer.special_text("unk")] and isinstance(pipeline.model, models.WordLevel)):
            return tokenizer
        guard = reserved_text_splitter(matched, pipeline.get_vocab().keys() - tokenizer.special.keys())
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [pipeline.pre_tokenizer]), guard])
        return cls(pipeline.to_str(), roles, settings)

    def pipeline(self) -> tokenizers.Tokenizer:
        """Return a copy of the pipeline that the caller may modify."""
        return tokenizers.Tokenizer.from_str(self.text)

    def __len__(self) -> int:
        return self._size

    @functools.cached_property
    def _size(self) -> int:
        return max(self._pipeline.get_vocab().values(), default=-1) + 1

    @functools.cached_property
    def framing(self) -> Framing:
        bare = self._pipeline.encode("a", add_special_tokens=False)
        framed = self._pipeline.post_process(bare)
        start = next((index for index, added in enumerate(framed.special_tokens_mask) if not added), 0)
        return tuple(framed.tokens[:start]), tuple(framed.tokens[start + len(bare) :])

    @property
    def has_whole_words(self) -> bool:
        model = self._pipeline.model
        has_byte_fallback = isinstance(model, models.BPE) and model.ignore_merges and model.byte_fallback
        return self.special_text("unk") is not None and (isinstance(model, models.WordLevel) or has_byte_fallback)

    def frames_as(self, framing: Framing) -> bool:
        return self.framing == tuple(tuple(map(self.special_text, names)) for names in framing)

    def template(self, framing: Framing, *, is_pair: bool) -> Template:
        """Return the layout of an input. If the file's own framing matches, its rule for pairs applies too."""
        if not self.frames_as(framing):
            return super().template(framing, is_pair=is_pair)
        texts = [self._pipeline.encode("a", add_special_tokens=False) for _ in range(1 + is_pair)]
        for text in texts:
            text.truncate(1)
        framed = self._pipeline.post_process(*texts)
        parts = zip(framed.tokens, framed.special_tokens_mask, framed.type_ids, strict=True)
        return [(token if is_added else None, token_type) for token, is_added, token_type in parts]

    def special_text(self, name: str) -> str | None:
        before, after = self.framing
        # A token that the model knows under another name is better than one that it has never seen.
        fallbacks = {"bos": ("<|endoftext|>", self.roles.get("eos")), "cls": before[:1], "sep": after[-1:]}
        candidates = (self.roles.get(name), *candidate_texts(name), *fallbacks.get(name, ()))
        return next((text for text in candidates if text in self.special), None)

    def with_special(self, names: Iterable[str]) -> Self:
        missing = [name for name in dict.fromkeys(names) if self.special_text(name) is None]
        if not missing:
            return self
        pipeline, roles = self.pipeline(), dict(self.roles)
        for name in missing:
            candidates = candidate_texts(name)
            text = next((text for text in candidates if pipeline.token_to_id(text) is not None), candidates[0])
            is_marker = is_fim_token(name) or (name in ROLES and name != "mask")
            pipeline.add_special_tokens([special_token(text, stands_for_words=not is_marker)])
            if name in ROLES:
                roles[name] = text
        return self.from_pipeline(pipeline, roles, self.settings)

    def pieces(self) -> list[str]:
        return [self._pipeline.id_to_token(index) or "" for index in range(len(self))]

    def _encode_whole(self, texts: list[str]) -> list[Ids]:
        encoded = self._pipeline.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encoded]

    def encode_with_offsets(self, texts: list[str]) -> list[tuple[Ids, Offsets]]:
        encoded = self._pipeline.encode_batch(texts, add_special_tokens=False)
        return [
            (np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.intp).reshape(-1, 2))
            for encoding in encoded
        ]

    def _joins_words(self) -> bool:
        # Added tokens are matched before the text is split into words.
        if any(" " in token.content.strip() for token in self._pipeline.get_added_tokens_decoder().values()):
            return True
        splitter = self._pipeline.pre_tokenizer
        return (splitter is None or len(splitter.pre_tokenize_str("ab cd")) == 1) and super()._joins_words()

    def decode(self, ids: Iterable[int]) -> str:
        return self._pipeline.decode([int(index) for index in ids])

    def render(self, ids: Iterable[int]) -> str:
        return self._render_all([list(map(int, ids))])[0]

    @functools.cached_property
    def token_texts(self) -> list[str]:
        if isinstance(model := self._pipeline.model, models.WordPiece):
            mark = model.continuing_subword_prefix
            return [piece.removeprefix(mark) if piece.startswith(mark) else f" {piece}" for piece in self.pieces()]
        return self._render_all([[index] for index in range(len(self))])

    def _render_all(self, texts: list[list[int]]) -> list[str]:
        # Decode after a word, since a decoder treats the first token differently.
        word = self.encode("a").tolist()
        lead, *decoded = self._pipeline.decode_batch([word + ids for ids in ([], *texts)], skip_special_tokens=False)
        return [text.removeprefix(lead) for text in decoded]

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        added, is_byte_level = self._pipeline.get_added_tokens_decoder(), self.is_byte_level()

        def to_bytes(piece: str) -> bytes:
            if is_byte_level:
                return piece.translate(_CHARACTER_TO_BYTE).encode("latin-1", "replace")
            return bytes.fromhex(piece[3:5]) if BYTE_PIECE.fullmatch(piece) else piece.replace("▁", " ").encode()

        return [piece.encode() if index in added else to_bytes(piece) for index, piece in enumerate(self.pieces())]

    @functools.cached_property
    def token_bytes_in_text(self) -> list[bytes]:
        is_wordpiece = isinstance(self._pipeline.model, models.WordPiece)
        return [text.encode() for text in self.token_texts] if is_wordpiece else self.token_bytes

    @property
    def reserved_ids(self) -> set[int]:
        return set(self._pipeline.get_added_tokens_decoder())

    def normalize(self, texts: Sequence[str]) -> list[str]:
        normalizer = self._pipeline.normalizer
        return list(texts if normalizer is None else map(normalizer.normalize_str, texts))

    def encode_words(self, texts: list[str]) -> list[list[list[int]]]:
        encoded = self._pipeline.encode_batch(texts, add_special_tokens=False)
        by_word = (itertools.groupby(zip(one.word_ids, one.ids, strict=True), lambda pair: pair[0]) for one in encoded)
        return [[[index for _, index in word] for _, word in words] for words in by_word]

    @functools.cached_property
    def without_prefix_space(self) -> Tokenizer:
        config = json.loads(self.text)
        steps = {key: _disable_prefix_space(config[key]) for key in ("normalizer", "pre_tokenizer")}
        changed = config | steps
        return self if changed == config else type(self)(json.dumps(changed), self.roles, self.settings)

    def files(self) -> dict[str, bytes]:
        roles = {f"{role}_token": self.roles.get(role) for role in ROLES}
        return {"tokenizer.json": self.text.encode(), "tokenizer_config.json": json_bytes({**self.settings, **roles})}

    def to_json(self) -> dict[str, Any]:
        return {"json": self.text, "roles": self.roles, "settings": self.settings}

    def is_byte_level(self) -> bool:
        steps = json.dumps(json.loads(self.text)["pre_tokenizer"])
        return isinstance(self._pipeline.model, models.BPE) and '"ByteLevel"' in steps


def _disable_prefix_space(step: Any) -> Any:
    if isinstance(step, list):
        return list(map(_disable_prefix_space, step))
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    overrides = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: overrides.get(key, _disable_prefix_space(value)) for key, value in step.items()}


def special_token(text: str, *, stands_for_words: bool, takes_next_space: bool = False) -> AddedToken:
    """Build a special token. A word's token includes the space before it, so one that replaces words must too."""
    return AddedToken(text, lstrip=stands_for_words, rstrip=takes_next_space, normalized=False, special=True)


def reserved_text_splitter(reserved: Iterable[str], ordinary: Collection[str]) -> pre_tokenizers.PreTokenizer:
    """Return a pre-tokenizer that splits inside each reserved text, so that the model cannot match it whole."""
    joined = {text[index : index + 2] for text in ordinary for index in range(len(text) - 1)}

    def split_pattern(text: str) -> str:
        # A split has no other effect if no piece spans it and it divides no run of unknown characters.
        index = min(
            range(1, len(text)), key=lambda index: (text[index - 1 : index + 1] in joined, text[index] not in ordinary)
        )
        return f"{re.escape(text[:index])}(?={re.escape(text[index:])})"

    pattern = "|".join(split_pattern(text) for text in reserved if len(text) > 1)
    return pre_tokenizers.Split(Regex(pattern), "merged_with_previous")
