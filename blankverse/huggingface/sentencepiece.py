"""A SentencePiece model as a `tokenizers` pipeline that gives the same ids."""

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
    converted = tokenizers.Tokenizer(_model(tokenizer))
    converted.normalizer = _normalizer(tokenizer)
    converted.pre_tokenizer = _pre_tokenizer(tokenizer)
    converted.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        + [decoders.Strip(" ", 1, 0)] * prefixed
    )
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


def _scores(tokenizer: SentencePieceTokenizer, *kinds: int) -> dict[str, float]:
    return {piece.piece: piece.score for piece in tokenizer.proto.pieces if piece.type in kinds}


def _model(tokenizer: SentencePieceTokenizer) -> models.Model:
    pieces, spec = tokenizer.proto.pieces, tokenizer.proto.trainer_spec
    if spec.model_type == spec.UNIGRAM:
        return models.Unigram([(piece.piece, piece.score) for piece in pieces], tokenizer["unk"], spec.byte_fallback)
    # SentencePiece keeps no merge list: it joins whichever neighbours make the piece with the best score.
    scores = _scores(tokenizer, PieceProto.NORMAL)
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
        ignore_merges=bool(_scores(tokenizer, PieceProto.USER_DEFINED)),  # No merge leads to a user's symbol.
    )


def _pre_tokenizer(tokenizer: SentencePieceTokenizer) -> pre_tokenizers.PreTokenizer:
    """Keep users' symbols whole, and keep text that spells "[MASK]" or "<0x41>" from matching that piece."""
    spec, steps = tokenizer.proto.trainer_spec, []
    symbols = sorted(_scores(tokenizer, PieceProto.USER_DEFINED), key=len, reverse=True)
    if symbols or spec.model_type == spec.UNIGRAM:
        ordinary = _scores(tokenizer, PieceProto.NORMAL, PieceProto.USER_DEFINED)
        steps.append(
            reserved_text_splitter(
                _scores(tokenizer, PieceProto.CONTROL, PieceProto.UNKNOWN, PieceProto.BYTE, PieceProto.UNUSED), ordinary
            )
        )
    if symbols:
        steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated"))
    return pre_tokenizers.Sequence(steps)


def _normalizer(tokenizer: SentencePieceTokenizer) -> normalizers.Normalizer:
    spec = tokenizer.proto.normalizer_spec
    steps = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
