"""The text that a tokenizer is trained on: a sample that takes bounded memory and time, whatever the corpus."""

import heapq
import random
from collections.abc import Iterator, Sequence

from blankverse.data_pipeline.readers.corpus import Corpus, ReadStats
from blankverse.data_pipeline.readers.long_text import Document, iter_chunks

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
