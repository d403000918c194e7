"""Learning subwords. All but WordPiece fall back on bytes and normalise nothing, so they lose no text."""

import io
from collections.abc import Sequence

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from blankverse.configs.data import Subwords
from blankverse.data_pipeline.tokenizers.json_model import JsonTokenizer
from blankverse.data_pipeline.tokenizers.sentencepiece_model import SentencePieceTokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError

# The special tokens that each kind has as its first ids. The others come last.
_SENTENCEPIECE_ROLES = {"pad": "<pad>", "eos": "</s>", "unk": "<unk>", "bos": "<s>"}
_FIRST_ROLES = {
    "bpe": _SENTENCEPIECE_ROLES,
    "unigram": _SENTENCEPIECE_ROLES,
    "byte-bpe": {"pad": "<pad>", "eos": "</s>", "bos": "<s>"},
    "wordpiece": {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "eos": "</s>", "bos": "<s>"},
}


def train_tokenizer(
    passages: Sequence[str],
    vocab_size: int,
    special_tokens: Sequence[str],
    size_option: str = "--vocab-size ",
    *,
    kind: Subwords = "bpe",
    lowercase: bool = False,
) -> Tokenizer:
    """A tokenizer of at most `vocab_size` tokens, the special ones included."""
    roles, added = _FIRST_ROLES[kind], _added(special_tokens, kind)
    check_room(vocab_size, special_tokens, kind, size_option)
    if kind in ("byte-bpe", "wordpiece"):
        pipeline = _pipeline(passages, vocab_size - added, kind, lowercase)
        return JsonTokenizer.prepared(pipeline, roles, {}).with_special(special_tokens)
    # Every character that is kept takes a place. When they do not fit, the rarer ones are left to bytes.
    for coverage in (0.9995, 0.98):
        try:
            return _sentencepiece(passages, vocab_size - added, kind, coverage).with_special(special_tokens)
        except RuntimeError as error:
            if "required_chars" not in str(error):
                raise UserError(f"cannot train a tokenizer on this corpus ({error}). Use another kind.") from None
    raise UserError(f"{size_option}{vocab_size} cannot hold the corpus's common characters. Raise it.")


def check_room(
    vocab_size: int, special_tokens: Sequence[str], kind: Subwords, size_option: str = "--vocab-size "
) -> None:
    reserved = 256 + len(_FIRST_ROLES[kind]) + _added(special_tokens, kind)
    if vocab_size <= reserved + 1:
        raise UserError(
            f"{size_option}{vocab_size} leaves no room for text: bytes and special tokens take {reserved}. "
            f"Use at least {reserved + 100}."
        )


def _added(special_tokens: Sequence[str], kind: Subwords) -> int:
    roles = _FIRST_ROLES[kind]
    return len(set(special_tokens) - {*roles, *roles.values()})


def _sentencepiece(passages: Sequence[str], vocab_size: int, kind: Subwords, coverage: float) -> Tokenizer:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(passages),
        model_writer=model,
        model_type=kind,
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=coverage,
        required_chars="▁",  # As bytes, a space would decode to that sign.
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        max_sentence_length=max(8000, 4 * max(map(len, passages))),
        minloglevel=2,
        **{f"{role}_id": index for index, role in enumerate(_SENTENCEPIECE_ROLES)},
    )
    return SentencePieceTokenizer(model.getvalue())


def _pipeline(passages: Sequence[str], vocab_size: int, kind: Subwords, lowercase: bool) -> tokenizers.Tokenizer:
    roles = _FIRST_ROLES[kind]
    options = {"vocab_size": vocab_size, "special_tokens": list(roles.values()), "show_progress": False}
    if kind == "byte-bpe":
        pipeline = tokenizers.Tokenizer(models.BPE())
        pipeline.pre_tokenizer, pipeline.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    else:
        pipeline = tokenizers.Tokenizer(models.WordPiece(unk_token=roles["unk"]))
        # BERT strips accents when it lower-cases, which merges distinct words of most languages.
        pipeline.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=False)
        pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        # A character can take two places: at the start of a word and inside one.
        trainer = trainers.WordPieceTrainer(limit_alphabet=(vocab_size - len(roles)) // 2, **options)
    pipeline.train_from_iterator(passages, trainer)
    return pipeline
