"""Learning subwords. All but WordPiece fall back on bytes and normalise nothing, so they lose no text."""

import heapq
import io
import random
from collections.abc import Iterator, Sequence
from typing import Any

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from blankverse.configs.data import NewTokenizer, Subwords
from blankverse.data_pipeline.readers.corpus import Corpus, ReadStats
from blankverse.data_pipeline.readers.long_text import Document, iter_chunks
from blankverse.data_pipeline.tokenizers.json_model import JsonTokenizer
from blankverse.data_pipeline.tokenizers.sentencepiece_model import SentencePieceTokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.data_pipeline.tokenizers.vocabularies import count_vocabulary
from blankverse.errors import UserError

_PASSAGE_CHARACTERS = 2000
_CHARACTERS_A_TOKEN = 1000
_READ_FOR_EACH_KEPT = 30
_FEWEST_FILES = 250


def sample_passages(corpora: Sequence[Corpus], vocab_size: int, characters: int | None = None) -> list[str]:
    """A uniform sample of the passages that are read, of at most `characters` in all. It is deterministic."""
    characters = room = characters or _CHARACTERS_A_TOKEN * vocab_size
    rng, size = random.Random(0), min(_PASSAGE_CHARACTERS, characters)
    kept: list[tuple[float, str]] = []
    for corpus in corpora:
        for document in _some_documents(corpus, _READ_FOR_EACH_KEPT * characters):
            for passage in iter_chunks(document, size):
                heapq.heappush(kept, (rng.random(), passage))
                room -= len(passage)
                while room < 0:
                    room += len(heapq.heappop(kept)[1])
    return [passage for _, passage in kept]


def _some_documents(corpus: Corpus, budget: int) -> Iterator[Document]:
    """All of a corpus that is within the budget. Of a larger one, the beginnings of files in a random order."""
    if corpus.size <= budget:
        yield from corpus.documents()
        return
    files, tally, left = list(corpus.formats), ReadStats(), budget
    random.Random(0).shuffle(files)
    mean_size = corpus.size / len(files)
    for file in files:
        quota = budget * file.size / mean_size / min(len(files), _FEWEST_FILES)
        for document in corpus.subset([file]).read(tally):
            yield document
            quota, left = quota - len(document), left - len(document)
            if min(quota, left) <= 0:
                break
        if left <= 0:
            return
    if left == budget:
        raise corpus.empty_error(tally.dropped)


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
    check_vocab_size(vocab_size, special_tokens, kind, size_option)
    if kind in ("byte-bpe", "wordpiece"):
        pipeline = _pipeline(passages, vocab_size - added, kind, lowercase)
        return JsonTokenizer.from_pipeline(pipeline, roles, {}).with_special(special_tokens)
    # Every character that is kept takes a place. When they do not fit, the rarer ones are left to bytes.
    for coverage in (0.9995, 0.98):
        try:
            return _sentencepiece(passages, vocab_size - added, kind, coverage).with_special(special_tokens)
        except RuntimeError as error:
            if "required_chars" not in str(error):
                raise UserError(f"cannot train a tokenizer on this corpus ({error}). Use another kind.") from None
    raise UserError(f"{size_option}{vocab_size} cannot hold the corpus's common characters. Raise it.")


def check_vocab_size(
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


def make_tokenizer(
    corpora: Sequence[Corpus],
    wanted: NewTokenizer,
    special: Sequence[str],
    options: tuple[str, str] = ("data.vocab_size=", "data.min_count="),
    sample: Sequence[str] = (),
) -> Tokenizer:
    """Subwords are learned from a sample, and whole words or characters are counted everywhere."""
    kind: Any = wanted.kind
    if wanted.has_subwords:
        passages = sample or sample_passages(corpora, wanted.vocab_size)
        return train_tokenizer(passages, wanted.vocab_size, special, options[0], kind=kind, lowercase=wanted.lowercase)
    rules: dict[str, Any] = {"min_count": wanted.min_count, "lowercase": wanted.lowercase, "options": options}
    documents = (document for corpus in corpora for document in corpus.documents())
    return count_vocabulary(documents, kind, wanted.vocab_size, special, **rules)
