"""A tokenizer backed by a SentencePiece model."""

import base64
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from blankverse.data_pipeline.tokenizers.tokenizer import SENTINEL, Ids, Offsets, Tokenizer, candidate_texts, sentinel

PieceProto = ModelProto.SentencePiece

_SPACE = "▁"


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model. Special tokens are stored as control pieces, so `model` is the whole tokenizer."""

    def __init__(self, model: bytes) -> None:
        self.model = model
        self.proto = ModelProto.FromString(model)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.special = {
            piece.piece: index
            for index, piece in enumerate(self.proto.pieces)
            if piece.type in (PieceProto.CONTROL, PieceProto.UNKNOWN)
        }

    def __len__(self) -> int:
        return len(self.proto.pieces)

    def files(self) -> dict[str, bytes]:
        return {"tokenizer.model": self.model}

    def to_json(self) -> dict[str, Any]:
        stored = {"sentencepiece": base64.b64encode(self.model).decode()}
        return {**stored, "settings": self.settings} if self.settings else stored

    def special_text(self, name: str) -> str | None:
        spec = self.proto.trainer_spec
        configured = [getattr(spec, f"{name}_piece")] if name in ("pad", "unk", "bos", "eos") else []
        return next((text for text in (*configured, *candidate_texts(name)) if text in self.special), None)

    def with_special(self, names: Iterable[str]) -> Self:
        proto = ModelProto.FromString(self.model)
        pieces = {piece.piece: piece for piece in proto.pieces}
        for name in dict.fromkeys(names):
            if self.special_text(name) is None:
                candidates = candidate_texts(name)
                present = [pieces[text] for text in candidates if text in pieces]
                # A user-defined piece keeps its id, but no longer matches any text.
                piece = present[0] if present else proto.pieces.add(piece=candidates[0], score=0.0)
                piece.type = PieceProto.CONTROL
        return type(self)(proto.SerializeToString()).with_settings(self.settings)

    def with_plain_sentinels(self) -> Self:
        """Return a tokenizer in which mT5's sentinels, ordinary pieces that begin with a space, are special tokens."""
        proto = ModelProto.FromString(self.model)
        spaced = [piece for piece in proto.pieces if piece.piece[0] == _SPACE and SENTINEL.fullmatch(piece.piece[1:])]
        if not spaced or sentinel(0) in self.pieces():
            return self
        for piece in spaced:
            piece.piece, piece.type = piece.piece[1:], PieceProto.CONTROL
        return type(self)(proto.SerializeToString())

    def render(self, ids: Iterable[int]) -> str:
        return b"".join(self.token_bytes[index] for index in ids).decode(errors="backslashreplace")

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        return [
            bytes.fromhex(piece.piece[3:5])
            if piece.type == PieceProto.BYTE
            else piece.piece.replace(_SPACE, " ").encode()
            for piece in self.proto.pieces
        ]

    @property
    def reserved_ids(self) -> set[int]:
        kinds = PieceProto.NORMAL, PieceProto.BYTE
        return {index for index, piece in enumerate(self.proto.pieces) if piece.type not in kinds}

    def normalize(self, texts: Sequence[str]) -> list[str]:
        return self._processor.normalize(list(texts))

    @functools.cached_property
    def without_prefix_space(self) -> Tokenizer:
        proto = ModelProto.FromString(self.model)
        proto.normalizer_spec.add_dummy_prefix = False
        return type(self)(proto.SerializeToString()) if self.proto.normalizer_spec.add_dummy_prefix else self

    @functools.cached_property
    def token_texts(self) -> list[str]:
        return [piece.decode(errors="backslashreplace") for piece in self.token_bytes]

    def decode(self, ids: Iterable[int]) -> str:
        return self._processor.decode([int(index) for index in ids])

    def pieces(self) -> list[str]:
        return [piece.piece for piece in self.proto.pieces]

    def _encode_whole(self, texts: list[str]) -> list[Ids]:
        return self._processor.encode(texts, return_type="numpy")

    def encode_with_offsets(self, texts: list[str]) -> list[tuple[Ids, Offsets]]:
        encoded = self._processor.encode(texts, return_type="offset_mapping") if texts else []
        return [
            (np.array(encoding["ids"], np.int32), np.array(encoding["offsets"], np.intp).reshape(-1, 2))
            for encoding in encoded
        ]
