"""Conversion of a SentencePiece model to a `tokenizers` pipeline that gives the same ids."""

import re

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from blankverse.data_pipeline.tokenizers.json_model import reserved_text_splitter, special_token
from blankverse.data_pipeline.tokenizers.sentencepiece_model import PieceProto, SentencePieceTokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import ROLES, Tokenizer, is_fim_token
from blankverse.errors import UserError

_SPACE = "▁"


def check_convertible(tokenizer: Tokenizer) -> None:
    if isinstance(tokenizer, SentencePieceTokenizer):
        spec = tokenizer.proto.trainer_spec
        if spec.model_type not in (spec.BPE, spec.UNIGRAM) or spec.treat_whitespace_as_suffix:
            raise UserError(
                "only BPE and unigram tokenizers that mark the start of a word can be exported. Train with one."
            )


def convert_sentencepiece(tokenizer: SentencePieceTokenizer) -> tokenizers.Tokenizer:
    check_convertible(tokenizer)
    prefixed = tokenizer.proto.normalizer_spec.add_dummy_prefix
    converted = tokenizers.Tokenizer(_build_model(tokenizer))
    converted.normalizer = _build_normalizer(tokenizer)
    converted.pre_tokenizer = _build_pre_tokenizer(tokenizer)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefixed:
        steps.append(decoders.Strip(" ", 1, 0))
    converted.decoder = decoders.Sequence(steps)
    markers = {tokenizer.special_text(role) for role in ROLES if role != "mask"}
    converted.add_special_tokens(
        [
            special_token(text, stands_for_words=False)
            if is_fim_token(text)
            else special_token(text, stands_for_words=text not in markers, takes_next_space=prefixed)
            for text in tokenizer.special
        ]
    )
    return converted


def _get_scores(tokenizer: SentencePieceTokenizer, *kinds: int) -> dict[str, float]:
    return {piece.piece: piece.score for piece in tokenizer.proto.pieces if piece.type in kinds}


def _build_model(tokenizer: SentencePieceTokenizer) -> models.Model:
    pieces, spec = tokenizer.proto.pieces, tokenizer.proto.trainer_spec
    if spec.model_type == spec.UNIGRAM:
        return models.Unigram([(piece.piece, piece.score) for piece in pieces], tokenizer["unk"], spec.byte_fallback)
    # SentencePiece has no list of merges: it joins the neighbors that form the highest-scoring piece.
    scores = _get_scores(tokenizer, PieceProto.NORMAL)
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]
    return models.BPE(
        {piece.piece: index for index, piece in enumerate(pieces)},
        merges,
        unk_token=tokenizer.special_text("unk"),
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
        ignore_merges=bool(_get_scores(tokenizer, PieceProto.USER_DEFINED)),  # No merge yields such a symbol.
    )


def _build_pre_tokenizer(tokenizer: SentencePieceTokenizer) -> pre_tokenizers.PreTokenizer:
    """Keep user-defined symbols whole, and stop text such as "[MASK]" or "<0x41>" from matching that piece."""
    spec = tokenizer.proto.trainer_spec
    steps = []
    symbols = sorted(_get_scores(tokenizer, PieceProto.USER_DEFINED), key=len, reverse=True)
    if symbols or spec.model_type == spec.UNIGRAM:
        ordinary = _get_scores(tokenizer, PieceProto.NORMAL, PieceProto.USER_DEFINED)
        reserved = _get_scores(tokenizer, PieceProto.CONTROL, PieceProto.UNKNOWN, PieceProto.BYTE, PieceProto.UNUSED)
        steps.append(reserved_text_splitter(reserved, ordinary))
    if symbols:
        steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated"))
    return pre_tokenizers.Sequence(steps)


def _build_normalizer(tokenizer: SentencePieceTokenizer) -> normalizers.Normalizer:
    spec = tokenizer.proto.normalizer_spec
    steps = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
