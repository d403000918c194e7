"""A SentencePiece model as `tokenizer.json`.

The files name the generic tokenizer class. A family's own class would keep the vocabulary but rebuild the
normaliser and pre-tokeniser as the published model had them, and so give other ids.
"""

import re
from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from blankverse.data_pipeline.tokenizer import ROLES, Piece, Tokenizer
from blankverse.errors import UserError

_SPACE = "▁"


def convert_tokenizer(tokenizer: Tokenizer, before: Sequence[str], after: Sequence[str]) -> tokenizers.Tokenizer:
    """`before` and `after` are the special tokens that it adds round a text."""
    prefixed = tokenizer.proto.normalizer_spec.add_dummy_prefix
    converted = tokenizers.Tokenizer(_model(tokenizer))
    converted.normalizer = _normalizer(tokenizer)
    converted.pre_tokenizer = _pre_tokenizer(tokenizer)
    converted.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        + [decoders.Strip(" ", 1, 0)] * prefixed
    )
    # A word's token holds the space before it, so a token that stands for words must take that space too.
    markers = {tokenizer.spelling(role) for role in ROLES if role != "mask"}
    converted.add_special_tokens(
        [
            AddedToken(text, lstrip=text not in markers, rstrip=prefixed, normalized=False, special=True)
            for text in tokenizer.special
        ]
    )
    opening, closing = ([str(tokenizer.spelling(name)) for name in names] for names in (before, after))
    converted.post_processor = processors.TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", *closing, *(f"{piece}:1" for piece in ("$B", *closing))],
        special_tokens=[(text, tokenizer.special[text]) for text in dict.fromkeys(opening + closing)],
    )
    return converted


def tokenizer_config(tokenizer: Tokenizer, max_length: int | None, *, token_types: bool) -> dict[str, Any]:
    roles = {f"{role}_token": text for role in ROLES if (text := tokenizer.spelling(role))}
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **roles,
        "additional_special_tokens": [text for text in tokenizer.special if text not in roles.values()],
        "model_input_names": ["input_ids", *["token_type_ids"] * token_types, "attention_mask"],
        "model_max_length": max_length,
        "clean_up_tokenization_spaces": False,
    }


def _scores(tokenizer: Tokenizer, *kinds: int) -> dict[str, float]:
    return {piece.piece: piece.score for piece in tokenizer.proto.pieces if piece.type in kinds}


def _model(tokenizer: Tokenizer) -> models.Model:
    pieces, spec = tokenizer.proto.pieces, tokenizer.proto.trainer_spec
    if spec.model_type not in (spec.BPE, spec.UNIGRAM) or spec.treat_whitespace_as_suffix:
        raise UserError("only BPE and unigram tokenizers that mark the start of a word can be exported.")
    if spec.model_type == spec.UNIGRAM:
        return models.Unigram([(piece.piece, piece.score) for piece in pieces], tokenizer["unk"], spec.byte_fallback)
    # SentencePiece keeps no merge list: it joins whichever neighbours make the piece with the best score.
    scores = _scores(tokenizer, Piece.NORMAL)
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]
    return models.BPE(
        {piece.piece: index for index, piece in enumerate(pieces)},
        merges,
        unk_token=tokenizer.spelling("unk"),
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
        ignore_merges=bool(_scores(tokenizer, Piece.USER_DEFINED)),  # No merge leads to a user's symbol.
    )


def _pre_tokenizer(tokenizer: Tokenizer) -> pre_tokenizers.PreTokenizer:
    """Keep users' symbols whole, and keep text that spells "[MASK]" or "<0x41>" from matching that piece."""
    spec, steps = tokenizer.proto.trainer_spec, []
    symbols = sorted(_scores(tokenizer, Piece.USER_DEFINED), key=len, reverse=True)
    if symbols or spec.model_type == spec.UNIGRAM:
        ordinary = _scores(tokenizer, Piece.NORMAL, Piece.USER_DEFINED)
        joined = {text[at : at + 2] for text in ordinary for at in range(len(text) - 1)}

        def break_inside(text: str) -> str:
            # Where no piece reaches across and no run of unknown characters is cut, a break changes nothing else.
            at = min(range(1, len(text)), key=lambda at: (text[at - 1 : at + 1] in joined, text[at] not in ordinary))
            return f"{re.escape(text[:at])}(?={re.escape(text[at:])})"

        reserved = _scores(tokenizer, Piece.CONTROL, Piece.UNKNOWN, Piece.BYTE, Piece.UNUSED)
        pattern = "|".join(break_inside(text) for text in reserved if len(text) > 1)
        steps.append(pre_tokenizers.Split(Regex(pattern), "merged_with_previous"))
    if symbols:
        steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated"))
    return pre_tokenizers.Sequence(steps)


def _normalizer(tokenizer: Tokenizer) -> normalizers.Normalizer:
    spec = tokenizer.proto.normalizer_spec
    steps = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
