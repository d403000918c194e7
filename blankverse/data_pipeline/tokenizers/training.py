"""Training a tokenizer on first use: BPE with byte fallback and no normalisation, so no text is lost."""

import heapq
import io
import random
from collections.abc import Iterable, Sequence

import sentencepiece

from blankverse.data_pipeline.tokenizers.sentencepiece_model import SentencePieceTokenizer
from blankverse.errors import UserError

_BUILT_IN_ROLES = ("pad", "eos", "unk", "bos")
_PASSAGE_CHARACTERS = 2000
_SAMPLE_CHARACTERS_A_TOKEN = 1000


def train_tokenizer(documents: Iterable[str], vocab_size: int, special_tokens: Sequence[str]) -> SentencePieceTokenizer:
    """A tokenizer of at most `vocab_size` tokens, the special ones included. It is deterministic."""
    added = set(special_tokens) - set(_BUILT_IN_ROLES)
    reserved = 256 + len(_BUILT_IN_ROLES) + len(added)
    if vocab_size <= reserved + 1:
        raise UserError(
            f"data.vocab_size={vocab_size} leaves no room for text: bytes and special tokens take {reserved}. "
            f"Use at least {reserved + 100}."
        )
    passages = _sample(documents, _SAMPLE_CHARACTERS_A_TOKEN * vocab_size)
    # Every character that is kept takes a place. When they do not fit, the rarer ones are left to bytes.
    for coverage in (0.9995, 0.98):
        try:
            return _train(passages, vocab_size - len(added), coverage).with_special(special_tokens)
        except RuntimeError as error:
            if "required_chars" not in str(error):
                raise UserError(f"cannot train a tokenizer on this corpus ({error}). Set data.tokenizer.") from None
    raise UserError(f"data.vocab_size={vocab_size} cannot hold the corpus's common characters. Raise it.")


def _sample(documents: Iterable[str], characters: int) -> list[str]:
    """A uniform sample of passages that holds at most `characters`, in one pass and bounded memory."""
    rng = random.Random(0)
    kept: list[tuple[float, str]] = []
    for document in documents:
        for start in range(0, len(document), _PASSAGE_CHARACTERS):
            passage = document[start : start + _PASSAGE_CHARACTERS]
            heapq.heappush(kept, (rng.random(), passage))
            characters -= len(passage)
            while characters < 0:
                characters += len(heapq.heappop(kept)[1])
    return [passage for _, passage in kept]


def _train(passages: list[str], vocab_size: int, coverage: float) -> SentencePieceTokenizer:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(passages),
        model_writer=model,
        model_type="bpe",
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
        max_sentence_length=4 * _PASSAGE_CHARACTERS,
        minloglevel=2,
        **{f"{role}_id": index for index, role in enumerate(_BUILT_IN_ROLES)},
    )
    return SentencePieceTokenizer(model.getvalue())
