"""A SentencePiece model and the special tokens that an objective needs on top of it."""

import base64
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from blankverse.data_pipeline.tokenizers.tokenizer import ROLES, Ids, Tokenizer

Piece = ModelProto.SentencePiece

_SPACE = "▁"
_CHUNK_CHARACTERS = 4096
_SPACE_BETWEEN_WORDS = re.compile(r"(?<=[A-Za-z0-9]) (?=[A-Za-z0-9])")


class SentencePieceTokenizer(Tokenizer):
    """Special tokens are control pieces of the model, so `model` alone is the whole tokenizer."""

    def __init__(self, model: bytes) -> None:
        self.model = model
        self.proto = ModelProto.FromString(model)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.special = {
            piece.piece: index
            for index, piece in enumerate(self.proto.pieces)
            if piece.type in (Piece.CONTROL, Piece.UNKNOWN)
        }

    def __len__(self) -> int:
        return len(self.proto.pieces)

    def files(self) -> dict[str, bytes]:
        return {"tokenizer.model": self.model}

    def to_json(self) -> dict[str, Any]:
        return {"sentencepiece": base64.b64encode(self.model).decode()}

    def spelling(self, name: str) -> str | None:
        spec = self.proto.trainer_spec
        own = [getattr(spec, f"{name}_piece")] if name in ("pad", "unk", "bos", "eos") else []
        return next((text for text in (*own, *ROLES.get(name, (name,))) if text in self.special), None)

    def with_special(self, names: Iterable[str]) -> Self:
        proto = ModelProto.FromString(self.model)
        pieces = {piece.piece: piece for piece in proto.pieces}
        for name in dict.fromkeys(names):
            if self.spelling(name) is None:
                spellings = ROLES.get(name, (name,))
                present = [pieces[text] for text in spellings if text in pieces]
                # A user-defined piece keeps its id, but text that spells it no longer matches it.
                piece = present[0] if present else proto.pieces.add(piece=spellings[0], score=0.0)
                piece.type = Piece.CONTROL
        return type(self)(proto.SerializeToString())

    def spell(self, ids: Iterable[int]) -> str:
        spelt = b""
        for index in ids:
            piece = self.proto.pieces[index]
            is_byte = piece.type == Piece.BYTE
            spelt += bytes.fromhex(piece.piece[3:5]) if is_byte else piece.piece.replace(_SPACE, " ").encode()
        return spelt.decode(errors="backslashreplace")

    def decode(self, ids: Iterable[int]) -> str:
        return self._processor.decode([int(index) for index in ids])

    def encode_all(self, texts: Sequence[str]) -> list[Ids]:
        """The cores share even a single long text."""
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
