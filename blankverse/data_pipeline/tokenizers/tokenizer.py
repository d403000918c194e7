"""What the rest of the product knows of a tokenizer."""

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

# The spellings under which a role is looked for. A missing one is added under the first.
ROLES = {
    "pad": ("<pad>", "[PAD]"),
    "unk": ("<unk>", "[UNK]"),
    "bos": ("<s>", "<bos>"),
    "eos": ("</s>", "<eos>", "<|endoftext|>"),
    "cls": ("[CLS]", "<cls>"),
    "sep": ("[SEP]", "<sep>"),
    "mask": ("[MASK]", "<mask>"),
}

SENTINEL = re.compile(r"<extra_id_\d+>")
"""The tokens that stand for T5's spans."""

FIM_ROLES = ("fim_prefix", "fim_suffix", "fim_middle", "fim_end")
FIM_TOKENS = {
    "starcoder": ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    "qwen": ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    "deepseek": ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),
    "code-llama": ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),
}
"""Of those roles, in order. Without the last, a middle ends in EOS."""

_FIM_SYNONYMS = {
    role: tuple(family[at] for family in FIM_TOKENS.values() if at < len(family)) for at, role in enumerate(FIM_ROLES)
}
_FIM_SYNONYMS |= {text: (text, *others) for others in _FIM_SYNONYMS.values() for text in others}

Ids = Int[np.ndarray, " tokens"]
Framing = tuple[Sequence[str], Sequence[str]]
"""The special tokens before a text and after it."""
Offsets = Int[np.ndarray, "tokens 2"]
"""The character at which each token starts, and the one after its last."""


def sentinel(index: int) -> str:
    return f"<extra_id_{index}>"


Template = list[tuple[str | None, int]]
"""For each part of an input, a special token's spelling or None for the next text; and its segment type."""

CHARACTERS_A_CALL = 2**18 * (os.cpu_count() or 1)
"""Enough to keep every core busy. A library's working memory is many times the text that it is given."""

_CHUNK_CHARACTERS = 4096
_SPACE_BETWEEN_WORDS = re.compile(r"(?<=[^\W_]) (?=[^\W_])")
_PROBE = "The 12 Quick naïve Привет 日本語 foxes don't  jump,\n\n\tover 3.14 (A b) ﬁne ١٢٣ 🙂 dogs."


def candidate_texts(name: str) -> tuple[str, ...]:
    """What serves for a role or a spelling, best first. Any family's FIM token serves for another's."""
    return ROLES.get(name) or _FIM_SYNONYMS.get(name) or (name,)


def is_fim_token(name: str) -> bool:
    return name in _FIM_SYNONYMS


def batch_texts(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for text in texts:
        batch.append(text)
        characters += len(text)
        if characters >= CHARACTERS_A_CALL:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


class Tokenizer(ABC):
    """Text to ids and back. No text, however it is spelt, encodes to a special token other than the unknown one.

    Special tokens are named by role ("mask") or by spelling ("<extra_id_0>").
    """

    special: dict[str, int]
    """The id of each special token's spelling."""
    settings: Mapping[str, Any] = {}
    """What training does not use but an export passes on, such as chat templates and sampling defaults."""

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy that has these settings as well."""
        other = copy.copy(self)
        other.settings = {**self.settings, **settings}
        return other

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def special_text(self, name: str) -> str | None:
        """How this tokenizer spells a special token, if it has it."""

    @abstractmethod
    def with_special(self, names: Iterable[str]) -> Self:
        """A tokenizer that has these special tokens. Missing ones are appended in the order given."""

    @abstractmethod
    def pieces(self) -> list[str]:
        """The spelling of each id."""

    @abstractmethod
    def _encode_whole(self, texts: list[str]) -> list[Ids]:
        """Encode on all cores, and add no special tokens."""

    @abstractmethod
    def encode_with_offsets(self, texts: list[str]) -> list[tuple[Ids, Offsets]]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ordinary tokens."""

    @abstractmethod
    def render(self, ids: Iterable[int]) -> str:
        """Tokens as they read in the middle of a text: special ones spelt out, and no space removed."""

    @functools.cached_property
    @abstractmethod
    def token_texts(self) -> list[str]:
        """What `spell` gives for each id, with a space before any that cannot continue a word."""

    @functools.cached_property
    @abstractmethod
    def token_bytes(self) -> list[bytes]:
        """The UTF-8 that each id stands for, which may be part of a character."""

    @functools.cached_property
    @abstractmethod
    def without_prefix_space(self) -> "Tokenizer":
        """For the rest of a text: the same, but it puts no space before what it encodes."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The whole tokenizer, as the files of a folder that `data.tokenizer` can name."""

    def write(self, folder: Path) -> None:
        for name, content in self.files().items():
            write_file(folder / name, content)

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """The whole tokenizer, as a run's record keeps it."""

    @property
    def framing(self) -> Framing | None:
        """What the tokenizer's own file puts round a text. None if its format cannot say."""
        return None

    @property
    def has_whole_words(self) -> bool:
        """Whether its unknown token stands for a whole word."""
        return False

    def template(self, framing: Framing, *, is_pair: bool) -> Template:
        """How an input is put together, in training and by an exported tokenizer alike."""
        opening, closing = ([str(self.special_text(name)) for name in names] for names in framing)
        # Of two closing tokens, as in XLNet, the last comes once, at the very end, and is a text of its own.
        each, last = closing[:1], closing[1:]
        texts = [(part, kind) for kind in range(1 + is_pair) for part in (None, *each)]
        return [*((part, 0) for part in opening), *texts, *((part, 2) for part in last)]

    @property
    def fingerprint(self) -> str:
        """A hash of what decides the ids, which the settings do not."""
        bare = copy.copy(self)
        bare.settings = {}
        return hashlib.sha256(b"".join(bare.files().values())).hexdigest()

    @functools.cached_property
    def ordinary_ids(self) -> Int[np.ndarray, " ordinary"]:
        return np.setdiff1d(np.arange(len(self)), list(self.special.values())).astype(np.int32)

    def encode_all(self, texts: Sequence[str]) -> list[Ids]:
        """The cores share even a single long text, which is cut where that does not change its ids."""
        chunked = [[text] if len(text) <= _CHUNK_CHARACTERS else self._chunks(text) for text in texts]
        batches = batch_texts(itertools.chain.from_iterable(chunked))
        encoded = itertools.chain.from_iterable(map(self._encode_whole, batches))
        return [
            next(encoded) if len(chunks) == 1 else np.concatenate([next(encoded) for _ in chunks]) for chunks in chunked
        ]

    def encode(self, text: str) -> Ids:
        return self.encode_all([text])[0]

    @property
    def word_prefix(self) -> str:
        """What to put before a text, so that it encodes as it would after other words."""
        return "" if self._skipped_at_a_cut else " "

    def find(self, name: str) -> int | None:
        spelling = self.special_text(name)
        return None if spelling is None else self.special[spelling]

    def __getitem__(self, name: str) -> int:
        """The id of a special token that the objective declared."""
        index = self.find(name)
        if index is None:
            raise KeyError(f"no special token {name}; the objective must list it in special_tokens()")
        return index

    def encodes_like(self, other: "Tokenizer") -> bool:
        """Whether the other's ids serve for this one, whatever their formats and the special tokens appended."""
        ours, theirs = self.pieces(), other.pieces()
        same_pieces = all(index < len(ours) and ours[index] == theirs[index] for index in other.ordinary_ids.tolist())
        more = set(range(len(theirs), len(ours))) - set(self.special.values())
        return same_pieces and not more and np.array_equal(self.encode(_PROBE), other.encode(_PROBE))

    def _joins_words(self) -> bool:
        """Whether a token can reach across the space between two words."""
        return any(re.search(r"[^▁Ġ\s][▁Ġ ]", piece) for piece in self.pieces())

    def _chunks(self, text: str) -> list[str]:
        chunks, start, skipped = [], 0, self._skipped_at_a_cut
        while skipped is not None and (cut := _SPACE_BETWEEN_WORDS.search(text, start + _CHUNK_CHARACTERS)):
            chunks.append(text[start : cut.start()])
            start = cut.start() + skipped
        return [*chunks, text[start:]]

    @functools.cached_property
    def _skipped_at_a_cut(self) -> int | None:
        """1 if it puts a space before every text, and so restores the one at a cut. None if no cut is safe."""
        if not self._joins_words():
            first, *others = _SPACE_BETWEEN_WORDS.split(_PROBE)
            for skipped in (0, 1):
                whole, *parts = self._encode_whole([_PROBE, first, *(f" {other}"[skipped:] for other in others)])
                if np.array_equal(whole, np.concatenate(parts)):
                    return skipped
        return None


_WINDOW_CHARACTERS = 2**15
_CONTEXT_CHARACTERS = 256
_WORD_END = re.compile(r"(?<=\w)\W")


def encode_chunked(tokenizer: Tokenizer, texts: Iterable[Iterable[str]]) -> Iterator[tuple[Ids, bool]]:
    """Encode texts that are each given in chunks. Yield each window's ids, and whether they begin a text."""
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
    """Yield each text to encode, and how many of its first tokens belong to the window before."""
    rest, dropped = "", 0
    for chunk in chunks:
        # The same cuts as `encode_all` makes, since a unigram model breaks ties by the rounding of its running score.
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
