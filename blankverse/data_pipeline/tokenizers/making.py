"""A new tokenizer of any kind."""

from collections.abc import Sequence
from typing import Any

from blankverse.configs.data import NewTokenizer
from blankverse.data_pipeline.readers.corpus import Corpus
from blankverse.data_pipeline.tokenizers.sampling import sample_passages
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.data_pipeline.tokenizers.training import train_tokenizer
from blankverse.data_pipeline.tokenizers.vocabularies import count_vocabulary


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
