"""A corpus to score, in memory."""

import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from blankverse.data_pipeline.locating import Tokenized
from blankverse.data_pipeline.readers.corpus import Corpus
from blankverse.data_pipeline.sentences import DocumentEncoder, TokenMask
from blankverse.data_pipeline.stores.manifest import store_in_memory
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.data_pipeline.tokenizers.tokenizer import Ids, Tokenizer
from blankverse.errors import UserError

_DOCUMENTS_A_CALL = 256


@dataclass(frozen=True)
class Text:
    documents: list[Ids]
    bytes: int
    unknown: int
    is_spelt: bool
    """The tokens lose nothing but spacing, so their bits are the bytes'."""
    store: Callable[[], TokenStore]
    """One that begins with the documents, and has their sentences."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.documents))


def read_text(corpus: Corpus | Tokenized, tokenizer: Tokenizer, max_tokens: int | None) -> Text:
    documents: list[Ids] = []
    sentence_starts: list[TokenMask] = []
    size, left, is_spelt = 0, max_tokens or sys.maxsize, True

    def encoded(corpus: Corpus) -> Iterator[tuple[str, Ids]]:
        encode = DocumentEncoder(tokenizer, corpus.options.settings.sentences)
        texts = iter(corpus)
        # With a limit, no more is read than is scored.
        while batch := list(itertools.islice(texts, 1 if max_tokens else _DOCUMENTS_A_CALL)):
            own, starts = encode(batch)
            sentence_starts.append(starts[:left])
            yield from zip(batch, own, strict=True)

    def store() -> TokenStore:
        if isinstance(corpus, Tokenized):
            return corpus.open(tokenizer)
        return store_in_memory(documents, len(tokenizer), np.concatenate(sentence_starts))

    both = encoded(corpus) if isinstance(corpus, Corpus) else ((tokenizer.decode(ids), ids) for ids in store())
    for text, ids in both:
        is_spelt = is_spelt and "".join(tokenizer.decode(ids).split()) == "".join(text.split())
        if len(ids):
            documents.append(ids[:left])
            size += len((text if len(ids) <= left else tokenizer.decode(ids[:left])).encode())
            left -= len(documents[-1])
        if not left:
            break
    if not documents:
        raise UserError("the tokenizer finds no tokens in the text. Check --data.")
    unknown = tokenizer.find("unk")
    return Text(documents, size, sum(int(np.count_nonzero(ids == unknown)) for ids in documents), is_spelt, store)
