"""The tokenizer interface, and the encoding of texts of any length in bounded memory."""

import collections
import copy
import functools
import hashlib
import itertools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Int

from blankverse.storage.files import write_file

# The token texts to try for each role. A missing role is added under the first.
ROLES = {
    "pad": ("<pad>", "[PAD]"),
    "unk": ("<unk>", "[UNK]"),
    "bos": ("<s>", "<bos>"),
    "eos": ("</s>", "<eos>", "<|endoftext|>"),
    "cls": ("[CLS]", "<cls>"),
    "sep": ("[SEP]", "<sep>"),
    "mask": ("[MASK]", "<mask>"),
}

DECODER_START = "decoder_start"
"""The key in `Tokenizer.settings` of the role that begins an encoder-decoder's target, if that is not "pad"."""

SENTINEL = re.compile(r"<extra_id_\d+>")
"""Matches the tokens that replace spans in T5."""

FIM_ROLES = ("fim_prefix", "fim_suffix", "fim_middle", "fim_end")
FIM_TOKENS = {
    "starcoder": ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    "qwen": ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    "deepseek": ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),
    "code-llama": ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),
}
"""Each family's tokens for `FIM_ROLES`, in order. If there is no `fim_end`, a middle ends with EOS."""

_FIM_SYNONYMS = {
    role: tuple(family[index] for family in FIM_TOKENS.values() if index < len(family))
    for index, role in enumerate(FIM_ROLES)
}
_FIM_SYNONYMS |= {text: (text, *others) for others in _FIM_SYNONYMS.values() for text in others}

Ids = Int[np.ndarray, " tokens"]
Framing = tuple[Sequence[str], Sequence[str]]
"""The special tokens that go before a text, and those that go after it."""
Offsets = Int[np.ndarray, "tokens 2"]
"""The range [start, stop) of characters that each token covers."""


Template = list[tuple[str | None, int]]
"""The parts of an input: a special token's text or None for the next text, each with its token type id."""

_CHARACTERS_PER_CALL = 2**18 * (os.cpu_count() or 1)
"""Enough to keep every core busy, but bounded, since a library's working memory is many times its input."""

_CHUNK_CHARACTERS = 4096
_WINDOW_CHARACTERS = 2**15
_CONTEXT_CHARACTERS = 256
_WORD_END = re.compile(r"(?<=\w)\W")
_SPACE_BETWEEN_WORDS = re.compile(r"(?<=[^\W_]) (?=[^\W_])")
_PROBE = "The 12 Quick naïve Привет 日本語 foxes don't  jump,\n\n\tover 3.14 (A b) ﬁne ١٢٣ 🙂 dogs."


def sentinel(index: int) -> str:
    return f"<extra_id_{index}>"


def candidate_texts(name: str) -> tuple[str, ...]:
    """Return the tokens that can serve as a role or a token, best first. FIM families are interchangeable."""
    return ROLES.get(name) or _FIM_SYNONYMS.get(name) or (name,)


def is_fim_token(name: str) -> bool:
    return name in _FIM_SYNONYMS


def batch_texts(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for text in texts:
        batch.append(text)
        characters += len(text)
        if characters >= _CHARACTERS_PER_CALL:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


class Tokenizer(ABC):
    """Converts between text and token ids. No text encodes to a special token, except the unknown token.

    A special token is named by its role ("mask") or by its text ("<extra_id_0>"). `len(tokenizer)` is the vocabulary
    size, including special tokens.

    Attributes:
        special: The id of each special token, by its text.
        settings: Options that do not change the ids, such as chat templates, sampling defaults and `DECODER_START`.
    """

    special: dict[str, int]
    settings: Mapping[str, Any] = {}

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy with these settings added."""
        other = copy.copy(self)
        other.settings = {**self.settings, **settings}
        return other

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def special_text(self, name: str) -> str | None:
        """Return the text of a special token, or None if the tokenizer lacks it."""

    @abstractmethod
    def with_special(self, names: Iterable[str]) -> Self:
        """Return a tokenizer that has these special tokens. Missing ones are appended in the order given."""

    @abstractmethod
    def pieces(self) -> list[str]:
        """Return the vocabulary entry of each id."""

    @abstractmethod
    def _encode_whole(self, texts: list[str]) -> list[Ids]:
        """Encode texts on all cores, without splitting them or adding special tokens."""

    @abstractmethod
    def encode_with_offsets(self, texts: list[str]) -> list[tuple[Ids, Offsets]]:
        """Return each text's `[tokens]` ids and `[tokens, 2]` character offsets."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of the ordinary tokens among `ids`."""

    @abstractmethod
    def render(self, ids: Iterable[int]) -> str:
        """Return tokens as they read in the middle of a text, keeping special tokens and any leading space."""

    @functools.cached_property
    @abstractmethod
    def token_texts(self) -> list[str]:
        """The result of `render` for each id, with a space before any token that cannot continue a word."""

    @functools.cached_property
    @abstractmethod
    def token_bytes(self) -> list[bytes]:
        """The UTF-8 bytes of each id, which may be only part of a character."""

    @functools.cached_property
    def token_bytes_in_text(self) -> list[bytes]:
        """The bytes that each id stands for in running text, with the space before a token that begins a word."""
        return self.token_bytes

    @property
    @abstractmethod
    def reserved_ids(self) -> set[int]:
        """The ids that are special, or that are matched whole before a text is split into pieces."""

    @abstractmethod
    def normalize(self, texts: Sequence[str]) -> list[str]:
        """Return the texts as the model reads them, for example in lower case."""

    def encode_words(self, texts: list[str]) -> list[list[list[int]]]:
        """Encode each text as the runs of ids between which the pre-tokenizer splits, if there is one."""
        return [[ids.tolist()] for ids in self._encode_whole(texts)]

    @functools.cached_property
    @abstractmethod
    def without_prefix_space(self) -> "Tokenizer":
        """A variant that prepends no space, for encoding the continuation of a text."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """Serialize the tokenizer as the files of a folder that `data.tokenizer` can name."""

    def write(self, folder: Path) -> None:
        for name, content in self.files().items():
            write_file(folder / name, content)

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Serialize the tokenizer for a run's metadata."""

    @property
    def framing(self) -> Framing | None:
        """The special tokens that the tokenizer's file adds around a text, or None if its format has no such rule."""
        return None

    @property
    def decoder_start(self) -> str:
        """The role of the token that begins an encoder-decoder's target."""
        return self.settings.get(DECODER_START, "pad")

    @property
    def has_whole_words(self) -> bool:
        """Whether the unknown token stands for a whole word."""
        return False

    def template(self, framing: Framing, *, is_pair: bool) -> Template:
        """Return the layout of an input, which training and an exported tokenizer must share."""
        opening, closing = ([str(self.special_text(name)) for name in names] for names in framing)
        # With two closing tokens, as in XLNet, the second appears once, at the very end, and has its own token type.
        each, last = closing[:1], closing[1:]
        texts = [(part, token_type) for token_type in range(1 + is_pair) for part in (None, *each)]
        return [*((part, 0) for part in opening), *texts, *((part, 2) for part in last)]

    @property
    def fingerprint(self) -> str:
        """A hash of everything that determines the ids, which excludes `settings`."""
        bare = copy.copy(self)
        bare.settings = {}
        return hashlib.sha256(b"".join(bare.files().values())).hexdigest()

    @functools.cached_property
    def ordinary_ids(self) -> Int[np.ndarray, " ordinary"]:
        """The ids of all tokens that are not special, as a sorted int32 array of shape `[ordinary]`."""
        return np.setdiff1d(np.arange(len(self)), list(self.special.values())).astype(np.int32)

    def encode_all(self, texts: Sequence[str]) -> list[Ids]:
        """Encode texts in parallel. A long text is split between cores wherever that does not change its ids."""
        chunked = [[text] if len(text) <= _CHUNK_CHARACTERS else self._chunks(text) for text in texts]
        batches = batch_texts(itertools.chain.from_iterable(chunked))
        encoded = itertools.chain.from_iterable(map(self._encode_whole, batches))
        return [
            next(encoded) if len(chunks) == 1 else np.concatenate([next(encoded) for _ in chunks]) for chunks in chunked
        ]

    def encode(self, text: str) -> Ids:
        """Return a text's ids as an int32 array of shape `[tokens]`, without special tokens."""
        return self.encode_all([text])[0]

    @property
    def word_prefix(self) -> str:
        """The prefix that makes a text encode as it would after other words: a space or nothing."""
        return "" if self._skipped_at_split else " "

    def find(self, name: str) -> int | None:
        """Return the id of a special token, or None if the tokenizer lacks it."""
        text = self.special_text(name)
        return None if text is None else self.special[text]

    def __getitem__(self, name: str) -> int:
        """Return the id of a special token.

        Args:
            name: A role, such as "cls" or "mask", or a token's text, such as "<extra_id_0>".

        Raises:
            KeyError: If the tokenizer lacks it. An objective lists the tokens that it needs in `special_tokens`.
        """
        index = self.find(name)
        if index is None:
            raise KeyError(f"no special token {name}; the objective must list it in special_tokens()")
        return index

    def encodes_like(self, other: "Tokenizer") -> bool:
        """Return whether `other`'s ids are valid for this tokenizer, ignoring format and appended special tokens."""
        own_pieces, other_pieces = self.pieces(), other.pieces()
        same_pieces = all(
            index < len(own_pieces) and own_pieces[index] == other_pieces[index]
            for index in other.ordinary_ids.tolist()
        )
        extra_ids = set(range(len(other_pieces), len(own_pieces))) - set(self.special.values())
        return same_pieces and not extra_ids and np.array_equal(self.encode(_PROBE), other.encode(_PROBE))

    def _joins_words(self) -> bool:
        """Return whether a token can span the space between two words."""
        return any(re.search(r"[^▁Ġ\s][▁Ġ ]", piece) for piece in self.pieces())

    def _chunks(self, text: str) -> list[str]:
        chunks, start, skipped = [], 0, self._skipped_at_split
        while skipped is not None and (cut := _SPACE_BETWEEN_WORDS.search(text, start + _CHUNK_CHARACTERS)):
            chunks.append(text[start : cut.start()])
            start = cut.start() + skipped
        return [*chunks, text[start:]]

    @functools.cached_property
    def _skipped_at_split(self) -> int | None:
        """The characters to drop when splitting at a space: 1 if the tokenizer prepends one. None if it is unsafe."""
        if not self._joins_words():
            first, *others = _SPACE_BETWEEN_WORDS.split(_PROBE)
            for skipped in (0, 1):
                whole, *parts = self._encode_whole([_PROBE, first, *(f" {other}"[skipped:] for other in others)])
                if np.array_equal(whole, np.concatenate(parts)):
                    return skipped
        return None


def encode_chunked(tokenizer: Tokenizer, texts: Iterable[Iterable[str]]) -> Iterator[tuple[Ids, bool]]:
    """Encode texts that each arrive in chunks. Yield each window's ids, and whether the window begins a text.

    A tokenizer needs up to several hundred bytes per input character. `Tokenizer.encode_all` splits a text at spaces,
    but Chinese has none, and some tokenizers join words. Such a text is split wherever a trial encoding shows a token
    boundary. The next window repeats the characters before the split and drops their tokens, so a tokenizer that
    prepends a space or strips whitespace does so only at the real ends of the text.
    """
    pending: collections.deque[tuple[int, bool]] = collections.deque()

    def windows() -> Iterator[str]:
        for chunks in texts:
            for number, (window, dropped) in enumerate(_windows(tokenizer, chunks)):
                pending.append((dropped, not number))
                yield window

    for batch in batch_texts(windows()):
        for ids in tokenizer.encode_all(batch):
            dropped, is_first = pending.popleft()
            yield ids[dropped:], is_first


def _windows(tokenizer: Tokenizer, chunks: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Yield each window to encode, and the number of its leading tokens that belong to the previous window."""
    rest, dropped = "", 0
    for chunk in chunks:
        # Split as `encode_all` does, since a unigram model breaks ties by the rounding of its running score.
        *finished, rest = tokenizer._chunks(rest + chunk)
        for text in finished:
            yield text, dropped
            dropped = 0
        while len(rest) > _WINDOW_CHARACTERS + 2 * _CONTEXT_CHARACTERS:
            start, cut, context_tokens = _find_cut(tokenizer, rest)
            yield rest[:cut], dropped
            rest, dropped = rest[start:], context_tokens
    yield rest, dropped


def _find_cut(tokenizer: Tokenizer, text: str) -> tuple[int, int, int]:
    """Return the start of the context before a token boundary, the boundary, and the number of tokens between them."""
    start, first, end = (_WINDOW_CHARACTERS + step * _CONTEXT_CHARACTERS for step in (-1, 0, 1))
    whole = tokenizer.encode(text[start : end + _CONTEXT_CHARACTERS])
    # A word's end is safest: inside a run of digits or of one letter, tokens depend on where the run began.
    word_ends = (match.start() for match in _WORD_END.finditer(text, first, end))
    for cut in itertools.chain(word_ends, range(first, end)):
        before = tokenizer.encode(text[start:cut])
        if np.array_equal(before, whole[: len(before)]):
            return start, cut, len(before)
    return first, first, 0  # Only tokens longer than the context leave no boundary.
