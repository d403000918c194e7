"""A SentencePiece model and the special tokens that an objective needs on top of it."""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import sentencepiece
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from jaxtyping import Int
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from blankverse.errors import UserError

Piece = ModelProto.SentencePiece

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

_SPACE = "▁"
_CHUNK_CHARACTERS = 4096
_SPACE_BETWEEN_WORDS = re.compile(r"(?<=[A-Za-z0-9]) (?=[A-Za-z0-9])")


class Tokenizer:
    """Text to ids and back. No text, however it is spelt, encodes to a special token.

    Special tokens are named by role ("mask") or by spelling ("<extra_id_0>"). They are control pieces of
    the model, so `model` alone is the whole tokenizer.
    """

    def __init__(self, model: bytes) -> None:
        self.model = model
        self.proto = ModelProto.FromString(model)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.special: dict[str, int] = {
            piece.piece: index
            for index, piece in enumerate(self.proto.pieces)
            if piece.type in (Piece.CONTROL, Piece.UNKNOWN)
        }

    @classmethod
    def from_file(cls, path: Path) -> "Tokenizer":
        if path.is_dir():
            path = path / ("spiece.model" if (path / "spiece.model").exists() else "tokenizer.model")
        way_out = "Name a SentencePiece .model file, or leave data.tokenizer out to train one."
        try:
            tokenizer = cls(path.read_bytes())
        except OSError as error:
            raise UserError(f"data.tokenizer: cannot read {path}: {error.strerror}. {way_out}") from None
        except (DecodeError, RuntimeError):
            tokenizer = None
        if not tokenizer:
            raise UserError(f"data.tokenizer: {path} is not a SentencePiece model. {way_out}")
        return tokenizer

    def __len__(self) -> int:
        return len(self.proto.pieces)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.model).hexdigest()

    def spelling(self, name: str) -> str | None:
        """How this tokenizer spells a special token, if it has it."""
        spec = self.proto.trainer_spec
        own = [getattr(spec, f"{name}_piece")] if name in ("pad", "unk", "bos", "eos") else []
        return next((text for text in (*own, *ROLES.get(name, (name,))) if text in self.special), None)

    def find(self, name: str) -> int | None:
        spelling = self.spelling(name)
        return None if spelling is None else self.special[spelling]

    def __getitem__(self, name: str) -> int:
        """The id of a special token that the objective declared."""
        index = self.find(name)
        if index is None:
            raise KeyError(f"no special token {name}; the objective must list it in special_tokens()")
        return index

    def with_special(self, names: Iterable[str]) -> "Tokenizer":
        """A tokenizer that has these special tokens. Missing ones are appended in the order given."""
        proto = ModelProto.FromString(self.model)
        pieces = {piece.piece: piece for piece in proto.pieces}
        for name in dict.fromkeys(names):
            if self.spelling(name) is None:
                spellings = ROLES.get(name, (name,))
                present = [pieces[text] for text in spellings if text in pieces]
                # A user-defined piece keeps its id, but text that spells it no longer matches it.
                piece = present[0] if present else proto.pieces.add(piece=spellings[0], score=0.0)
                piece.type = Piece.CONTROL
        return Tokenizer(proto.SerializeToString())

    @functools.cached_property
    def ordinary_ids(self) -> Int[np.ndarray, " ordinary"]:
        return np.setdiff1d(np.arange(len(self)), list(self.special.values())).astype(np.int32)

    def spell(self, ids: Iterable[int]) -> str:
        """Tokens as they read in the middle of a text: special ones spelt out, and no space removed."""
        spelt = b""
        for index in ids:
            piece = self.proto.pieces[index]
            is_byte = piece.type == Piece.BYTE
            spelt += bytes.fromhex(piece.piece[3:5]) if is_byte else piece.piece.replace(_SPACE, " ").encode()
        return spelt.decode(errors="backslashreplace")

    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ordinary tokens."""
        return self._processor.decode([int(index) for index in ids])

    def encode(self, text: str) -> Int[np.ndarray, " tokens"]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[Int[np.ndarray, " tokens"]]:
        """Encode on all cores, which share even a single long text."""
        chunked = [list(self._chunks(text)) for text in texts]
        encoded = iter(self._processor.encode([chunk for chunks in chunked for chunk in chunks]))
        return [np.concatenate([np.array(next(encoded), np.int32) for _ in chunks]) for chunks in chunked]

    def _chunks(self, text: str) -> Iterator[str]:
        """Cut between words, where the parts encode to the same ids as the whole."""
        start = 0
        while self._splits_at_spaces and (cut := _SPACE_BETWEEN_WORDS.search(text, start + _CHUNK_CHARACTERS)):
            yield text[start : cut.start()]
            # A model that puts a space before every text restores this one itself.
            start = cut.end() if self.proto.normalizer_spec.add_dummy_prefix else cut.start()
        yield text[start:]

    @functools.cached_property
    def _splits_at_spaces(self) -> bool:
        normalizer = self.proto.normalizer_spec
        loses_leading_space = normalizer.remove_extra_whitespaces and not normalizer.add_dummy_prefix
        return not (
            loses_leading_space
            or self.proto.trainer_spec.treat_whitespace_as_suffix
            or any(_SPACE in piece.piece.lstrip(_SPACE) for piece in self.proto.pieces)
        )
