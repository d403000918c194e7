"""Trained word vectors: nearest neighbors, analogies, and word2vec's two file formats."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from blankverse.baselines.vocabulary import escape_words
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError, suggest

_QUESTIONS_PER_CHUNK = 256


@dataclass(frozen=True)
class WordVectors:
    """The word vectors of a CBOW or skip-gram run, as returned by `blankverse.load`.

    Attributes:
        words: The words that were seen in training, most frequent first.
        vectors: Their vectors, of shape `[words, width]`.
    """

    words: Sequence[str]
    vectors: Float[np.ndarray, "words width"]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], tokenizer: Tokenizer) -> "WordVectors":
        counts, words = arrays["counts"], escape_words(tokenizer)
        ids = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return cls([words[index] for index in ids], arrays["inputs"][ids])

    def neighbours(self, plus: Sequence[str], minus: Sequence[str] = (), count: int = 10) -> dict[str, float]:
        """Find the words nearest to the sum of some words' unit vectors, minus those of others.

        Args:
            plus: The words to add.
            minus: The words to subtract.
            count: The number of words to return.

        Returns:
            The nearest words other than those given, in order, each with its cosine similarity.

        Raises:
            UserError: If a word is not in the vocabulary.
        """
        added, subtracted = ([self._find_word(word) for word in words] for words in (plus, minus))
        query = self._unit_vectors[added].sum(0) - self._unit_vectors[subtracted].sum(0)
        cosines = self._unit_vectors @ query / (np.linalg.norm(query) or 1)
        nearest = np.argsort(-cosines, kind="stable")[: count + len(added) + len(subtracted)].tolist()
        return dict([(self.words[i], float(cosines[i])) for i in nearest if i not in added + subtracted][:count])

    def solve_analogies(self, questions: Sequence[Sequence[str]]) -> list[bool | None]:
        """Return whether b - a + c is nearest to d for each (a, b, c, d), ignoring case, or None for unknown words."""
        most_frequent = {word.lower(): i for i, word in reversed(list(enumerate(self.words)))}
        canonical: Int[np.ndarray, " words"] = np.array([most_frequent[word.lower()] for word in self.words])
        indices = np.array([[most_frequent.get(word.lower(), -1) for word in row] for row in questions]).reshape(-1, 4)
        known, answers = np.flatnonzero((indices >= 0).all(1)), np.full(len(indices), None)
        for first in range(0, len(known), _QUESTIONS_PER_CHUNK):
            a, b, c, d = indices[chunk := known[first : first + _QUESTIONS_PER_CHUNK]].T
            cosines = (self._unit_vectors[b] - self._unit_vectors[a] + self._unit_vectors[c]) @ self._unit_vectors.T
            cosines[(canonical == a[:, None]) | (canonical == b[:, None]) | (canonical == c[:, None])] = -np.inf
            answers[chunk] = (canonical[cosines.argmax(1)] == d).tolist()
        return answers.tolist()

    def write(self, path: Path, *, binary: bool) -> None:
        with path.open("wb") as file:
            file.write("{} {}\n".format(*self.vectors.shape).encode())
            # Nine significant digits round-trip a float32.
            row_format = " ".join(["%.9g"] * self.vectors.shape[1])
            for word, vector in zip(self.words, self.vectors.astype("<f4"), strict=True):
                numbers = vector.tobytes() if binary else (row_format % tuple(vector.tolist())).encode()
                file.write(word.encode() + b" " + numbers + b"\n")

    @functools.cached_property
    def _unit_vectors(self) -> Float[np.ndarray, "words width"]:
        return self.vectors / np.maximum(np.linalg.norm(self.vectors, axis=1, keepdims=True), 1e-30)

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {word: i for i, word in enumerate(self.words)}

    def _find_word(self, word: str) -> int:
        word_index = self._indices.get(word, self._indices.get(word.lower()))
        if word_index is None:
            nearest = suggest(word, self.words)
            hint = nearest if nearest.startswith("Did") else "It was rarer than data.min_count, or never occurred."
            raise UserError(f"{word} is not among the model's {len(self.words):,} words. {hint}")
        return word_index
