"""A Hugging Face `tokenizer.json`: WordPiece, byte-level BPE, unigram or any other pipeline that it describes."""

import functools
import json
import re
from collections.abc import Collection, Iterable, Mapping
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

_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
# Byte-level BPE writes a visible byte as its Latin-1 character, and the others as the characters from U+0100 on.
_BYTE_OF_SIGN = dict(enumerate((byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()), 256))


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
        """Made fit for a corpus: it cuts and pads nothing, draws nothing, and reads no text as a special token."""
        pipeline.no_truncation()
        pipeline.no_padding()
        if isinstance(pipeline.model, models.BPE):
            pipeline.model.dropout = None
        tokenizer = cls(pipeline.to_str(), roles, settings)
        encoded = tokenizer.encode_all(list(tokenizer.special))
        # A unigram vocabulary lists its special tokens as pieces, which the text that spells them would match.
        matched = [
            text
            for (text, index), ids in zip(tokenizer.special.items(), encoded, strict=True)
            if index in ids and len(text) > 1 and (text != tokenizer.special_text("unk") or len(ids) <= 2)
        ]
        # Among whole words, a corpus's own <unk> is one unknown word, and breaking it would make two.
        if not matched or (matched == [tokenizer.special_text("unk")] and isinstance(pipeline.model, models.WordLevel)):
            return tokenizer
        guard = reserved_text_splitter(matched, pipeline.get_vocab().keys() - tokenizer.special.keys())
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [pipeline.pre_tokenizer]), guard])
        return cls(pipeline.to_str(), roles, settings)

    def pipeline(self) -> tokenizers.Tokenizer:
        """A copy to change."""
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
        start = next((at for at, added in enumerate(framed.special_tokens_mask) if not added), 0)
        return tuple(framed.tokens[:start]), tuple(framed.tokens[start + len(bare) :])

    @property
    def has_whole_words(self) -> bool:
        model = self._pipeline.model
        is_spelt = isinstance(model, models.BPE) and model.ignore_merges and model.byte_fallback
        return self.special_text("unk") is not None and (isinstance(model, models.WordLevel) or is_spelt)

    def frames_as(self, framing: Framing) -> bool:
        return self.framing == tuple(tuple(map(self.special_text, names)) for names in framing)

    def template(self, framing: Framing, *, is_pair: bool) -> Template:
        """A file that frames a text in that way has its own rule for a pair."""
        if not self.frames_as(framing):
            return super().template(framing, is_pair=is_pair)
        texts = [self._pipeline.encode("a", add_special_tokens=False) for _ in range(1 + is_pair)]
        for text in texts:
            text.truncate(1)
        framed = self._pipeline.post_process(*texts)
        parts = zip(framed.tokens, framed.special_tokens_mask, framed.type_ids, strict=True)
        return [(token if is_added else None, kind) for token, is_added, kind in parts]

    def special_text(self, name: str) -> str | None:
        before, after = self.framing
        # What the model knows under another name serves better than a token that it has never seen.
        stand_ins = {"bos": ("<|endoftext|>", self.roles.get("eos")), "cls": before[:1], "sep": after[-1:]}
        candidates = (self.roles.get(name), *candidate_texts(name), *stand_ins.get(name, ()))
        return next((text for text in candidates if text in self.special), None)

    def with_special(self, names: Iterable[str]) -> Self:
        missing = [name for name in dict.fromkeys(names) if self.special_text(name) is None]
        if not missing:
            return self
        pipeline, roles = self.pipeline(), dict(self.roles)
        for name in missing:
            spellings = candidate_texts(name)
            text = next((text for text in spellings if pipeline.token_to_id(text) is not None), spellings[0])
            is_marker = is_fim_token(name) or (name in ROLES and name != "mask")
            pipeline.add_special_tokens([special_token(text, stands_for_words=not is_marker)])
            roles |= {name: text} if name in ROLES else {}
        return self.from_pipeline(pipeline, roles, self.settings)

    def pieces(self) -> list[str]:
        return [self._pipeline.id_to_token(index) or "" for index in range(len(self))]

    def _encode_whole(self, texts: list[str]) -> list[Ids]:
        encoded = self._pipeline.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(one.ids, np.int32) for one in encoded]

    def encode_with_offsets(self, texts: list[str]) -> list[tuple[Ids, Offsets]]:
        encoded = self._pipeline.encode_batch(texts, add_special_tokens=False)
        return [(np.array(one.ids, np.int32), np.array(one.offsets, np.intp).reshape(-1, 2)) for one in encoded]

    def _joins_words(self) -> bool:
        # Added tokens are matched before the text is split into words.
        if any(" " in token.content.strip() for token in self._pipeline.get_added_tokens_decoder().values()):
            return True
        splitter = self._pipeline.pre_tokenizer
        return (splitter is None or len(splitter.pre_tokenize_str("ab cd")) == 1) and super()._joins_words()

    def decode(self, ids: Iterable[int]) -> str:
        return self._pipeline.decode([int(index) for index in ids])

    def render(self, ids: Iterable[int]) -> str:
        return self._spell_all([list(map(int, ids))])[0]

    @functools.cached_property
    def token_texts(self) -> list[str]:
        if isinstance(model := self._pipeline.model, models.WordPiece):
            mark = model.continuing_subword_prefix
            return [piece.removeprefix(mark) if piece.startswith(mark) else f" {piece}" for piece in self.pieces()]
        return self._spell_all([[index] for index in range(len(self))])

    def _spell_all(self, texts: list[list[int]]) -> list[str]:
        # After a word, since a decoder treats the first token differently.
        word = self.encode("a").tolist()
        lead, *spelt = self._pipeline.decode_batch([word + ids for ids in ([], *texts)], skip_special_tokens=False)
        return [text.removeprefix(lead) for text in spelt]

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        added, is_byte_level = self._pipeline.get_added_tokens_decoder(), self.is_byte_level()

        def spelt(piece: str) -> bytes:
            if is_byte_level:
                return piece.translate(_BYTE_OF_SIGN).encode("latin-1", "replace")
            return bytes.fromhex(piece[3:5]) if _BYTE_PIECE.fullmatch(piece) else piece.replace("▁", " ").encode()

        return [piece.encode() if index in added else spelt(piece) for index, piece in enumerate(self.pieces())]

    @functools.cached_property
    def without_prefix_space(self) -> Tokenizer:
        described = json.loads(self.text)
        steps = {key: _adding_no_space(described[key]) for key in ("normalizer", "pre_tokenizer")}
        changed = described | steps
        return self if changed == described else type(self)(json.dumps(changed), self.roles, self.settings)

    def files(self) -> dict[str, bytes]:
        roles = {f"{role}_token": self.roles.get(role) for role in ROLES}
        return {"tokenizer.json": self.text.encode(), "tokenizer_config.json": json_bytes({**self.settings, **roles})}

    def to_json(self) -> dict[str, Any]:
        return {"json": self.text, "roles": self.roles, "settings": self.settings}

    def is_byte_level(self) -> bool:
        steps = json.dumps(json.loads(self.text)["pre_tokenizer"])
        return isinstance(self._pipeline.model, models.BPE) and '"ByteLevel"' in steps


def _adding_no_space(step: Any) -> Any:
    if isinstance(step, list):
        return list(map(_adding_no_space, step))
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    silenced = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: silenced.get(key, _adding_no_space(value)) for key, value in step.items()}


def special_token(text: str, *, stands_for_words: bool, takes_next_space: bool = False) -> AddedToken:
    """A word's token holds the space before it, so a token that stands for words must take that space too."""
    return AddedToken(text, lstrip=stands_for_words, rstrip=takes_next_space, normalized=False, special=True)


def reserved_text_splitter(reserved: Iterable[str], ordinary: Collection[str]) -> pre_tokenizers.PreTokenizer:
    """A step that breaks text inside each reserved spelling, so that the model cannot match it whole."""
    joined = {text[at : at + 2] for text in ordinary for at in range(len(text) - 1)}

    def break_inside(text: str) -> str:
        # Where no piece reaches across and no run of unknown characters is cut, a break changes nothing else.
        at = min(range(1, len(text)), key=lambda at: (text[at - 1 : at + 1] in joined, text[at] not in ordinary))
        return f"{re.escape(text[:at])}(?={re.escape(text[at:])})"

    pattern = "|".join(break_inside(text) for text in reserved if len(text) > 1)
    return pre_tokenizers.Split(Regex(pattern), "merged_with_previous")
