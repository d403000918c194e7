"""Training a tokenizer. All subword kinds except WordPiece are lossless: they cover every byte and do not normalize."""

import heapq
import io
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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

# The special tokens that each kind has as its first ids. The others come last.
_SENTENCEPIECE_ROLES = {"pad": "<pad>", "eos": "</s>", "unk": "<unk>", "bos": "<s>"}
_FIRST_ROLES = {
    "bpe": _SENTENCEPIECE_ROLES,
    "unigram": _SENTENCEPIECE_ROLES,
    "byte-bpe": {"pad": "<pad>", "eos": "</s>", "bos": "<s>"},
    "wordpiece": {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "eos": "</s>", "bos": "<s>"},
}

_PASSAGE_CHARACTERS = 2000
_CHARACTERS_PER_TOKEN = 1000
_OVERSAMPLING = 30
_MIN_FILES = 250


def make_tokenizer(
    corpora: Sequence[Corpus],
    spec: NewTokenizer,
    special: Sequence[str],
    options: tuple[str, str] = ("data.vocab_size=", "data.min_count="),
    sample: Sequence[str] = (),
) -> Tokenizer:
    """Build a tokenizer of any kind. Subwords are learned from a sample; words and characters are counted in full."""
    kind: Any = spec.kind
    if spec.has_subwords:
        passages = sample or sample_passages(corpora, spec.vocab_size)
        return train_tokenizer(passages, spec.vocab_size, special, options[0], kind=kind, lowercase=spec.lowercase)
    rules: dict[str, Any] = {"min_count": spec.min_count, "lowercase": spec.lowercase, "options": options}
    documents = (document for corpus in corpora for document in corpus.documents())
    return count_vocabulary(documents, kind, spec.vocab_size, special, **rules)


def train_tokenizer(
    passages: Sequence[str],
    vocab_size: int,
    special_tokens: Sequence[str],
    size_option: str = "--vocab-size ",
    *,
    kind: Subwords = "bpe",
    lowercase: bool = False,
) -> Tokenizer:
    """Train a subword tokenizer with at most `vocab_size` tokens, including the special ones."""
    roles, added = _FIRST_ROLES[kind], _count_appended(special_tokens, kind)
    check_vocab_size(vocab_size, special_tokens, kind, size_option)
    if kind in ("byte-bpe", "wordpiece"):
        pipeline = _train_pipeline(passages, vocab_size - added, kind, lowercase)
        return JsonTokenizer.from_pipeline(pipeline, roles, {}).with_special(special_tokens)
    # Each character takes a vocabulary entry. If they do not fit, the rarer ones fall back to bytes.
    for coverage in (0.9995, 0.98):
        try:
            return _train_sentencepiece(passages, vocab_size - added, kind, coverage).with_special(special_tokens)
        except RuntimeError as error:
            if "required_chars" not in str(error):
                raise UserError(f"cannot train a tokenizer on this corpus ({error}). Use another kind.") from None
    raise UserError(f"{size_option}{vocab_size} cannot hold the corpus's common characters. Raise it.")


def check_vocab_size(
    vocab_size: int, special_tokens: Sequence[str], kind: Subwords, size_option: str = "--vocab-size "
) -> None:
    reserved = 256 + len(_FIRST_ROLES[kind]) + _count_appended(special_tokens, kind)
    if vocab_size <= reserved + 1:
        raise UserError(
            f"{size_option}{vocab_size} leaves no room for text: bytes and special tokens take {reserved}. "
            f"Use at least {reserved + 100}."
        )


def _count_appended(special_tokens: Sequence[str], kind: Subwords) -> int:
    roles = _FIRST_ROLES[kind]
    return len(set(special_tokens) - {*roles, *roles.values()})


def _train_sentencepiece(passages: Sequence[str], vocab_size: int, kind: Subwords, coverage: float) -> Tokenizer:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(passages),
        model_writer=model,
        model_type=kind,
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=coverage,
        required_chars="▁",  # With byte fallback, a space would decode as this symbol.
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


def _train_pipeline(passages: Sequence[str], vocab_size: int, kind: Subwords, lowercase: bool) -> tokenizers.Tokenizer:
    roles = _FIRST_ROLES[kind]
    options = {"vocab_size": vocab_size, "special_tokens": list(roles.values()), "show_progress": False}
    if kind == "byte-bpe":
        pipeline = tokenizers.Tokenizer(models.BPE())
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        pipeline.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    else:
        pipeline = tokenizers.Tokenizer(models.WordPiece(unk_token=roles["unk"]))
        # BERT strips accents when it lower-cases, which merges distinct words of most languages.
        pipeline.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=False)
        pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        # A character can take two entries: one at the start of a word, and one inside it.
        trainer = trainers.WordPieceTrainer(limit_alphabet=(vocab_size - len(roles)) // 2, **options)
    pipeline.train_from_iterator(passages, trainer)
    return pipeline


class Compression(NamedTuple):
    """How well a tokenizer fits a text. One unknown token may stand for many bytes, so both figures matter."""

    bytes_per_token: float
    unknown_share: float

    def __str__(self) -> str:
        unknown = f" ({self.unknown_share:.2%} of the tokens unknown)" if self.unknown_share else ""
        return f"{self.bytes_per_token:.2f} bytes per token{unknown}"


def measure_compression(tokenizer: Tokenizer, passages: Sequence[str]) -> Compression:
    encoded, unknown = tokenizer.encode_all(passages), tokenizer.find("unk")
    tokens = max(1, sum(map(len, encoded)))
    size = sum(len(passage.encode()) for passage in passages)
    return Compression(size / tokens, sum(int((ids == unknown).sum()) for ids in encoded) / tokens)


def sample_passages(corpora: Sequence[Corpus], vocab_size: int, characters: int | None = None) -> list[str]:
    """Return a deterministic, uniform sample of the passages that are read, with at most `characters` in total.

    The time and memory that this takes are bounded, whatever the size of the corpus.
    """
    characters = free = characters or _CHARACTERS_PER_TOKEN * vocab_size
    rng, size = random.Random(0), min(_PASSAGE_CHARACTERS, characters)
    kept: list[tuple[float, str]] = []
    for corpus in corpora:
        for document in _sample_documents(corpus, _OVERSAMPLING * characters):
            for passage in iter_chunks(document, size):
                heapq.heappush(kept, (rng.random(), passage))
                free -= len(passage)
                while free < 0:
                    free += len(heapq.heappop(kept)[1])
    return [passage for _, passage in kept]


def _sample_documents(corpus: Corpus, budget: int) -> Iterator[Document]:
    """Yield a whole corpus if it is within the budget, and otherwise the beginnings of files in random order."""
    if corpus.size <= budget:
        yield from corpus.documents()
        return
    files = list(corpus.formats)
    stats, remaining = ReadStats(), budget
    random.Random(0).shuffle(files)
    mean_size = corpus.size / len(files)
    for file in files:
        quota = budget * file.size / mean_size / min(len(files), _MIN_FILES)
        for document in corpus.subset([file]).read(stats):
            yield document
            quota, remaining = quota - len(document), remaining - len(document)
            if min(quota, remaining) <= 0:
                break
        if remaining <= 0:
            return
    if remaining == budget:
        raise corpus.empty_error(stats.dropped)
