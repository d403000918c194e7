"""What the rest of the product knows of a tokenizer."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Int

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

Ids = Int[np.ndarray, " tokens"]
Framing = tuple[Sequence[str], Sequence[str]]
"""The special tokens before a text and after it."""


class Tokenizer(ABC):
    """Text to ids and back. No text, however it is spelt, encodes to a special token other than the unknown one.

    Special tokens are named by role ("mask") or by spelling ("<extra_id_0>").
    """

    special: dict[str, int]
    """The id of each special token's spelling."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def spelling(self, name: str) -> str | None:
        """How this tokenizer spells a special token, if it has it."""

    @abstractmethod
    def with_special(self, names: Iterable[str]) -> Self:
        """A tokenizer that has these special tokens. Missing ones are appended in the order given."""

    @abstractmethod
    def encode_all(self, texts: Sequence[str]) -> list[Ids]:
        """Encode on all cores, and add no special tokens."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ordinary tokens."""

    @abstractmethod
    def spell(self, ids: Iterable[int]) -> str:
        """Tokens as they read in the middle of a text: special ones spelt out, and no space removed."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The whole tokenizer, as the files of a folder that `data.tokenizer` can name."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """The whole tokenizer, as a run's record keeps it."""

    @property
    def framing(self) -> Framing | None:
        """What the tokenizer's own file puts round a text. None if its format cannot say."""
        return None

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(self.files().values())).hexdigest()

    @functools.cached_property
    def ordinary_ids(self) -> Int[np.ndarray, " ordinary"]:
        return np.setdiff1d(np.arange(len(self)), list(self.special.values())).astype(np.int32)

    def encode(self, text: str) -> Ids:
        return self.encode_all([text])[0]

    def find(self, name: str) -> int | None:
        spelling = self.spelling(name)
        return None if spelling is None else self.special[spelling]

    def __getitem__(self, name: str) -> int:
        """The id of a special token that the objective declared."""
        index = self.find(name)
        if index is None:
            raise KeyError(f"no special token {name}; the objective must list it in special_tokens()")
        return index
