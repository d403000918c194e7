"""Trained word vectors: their neighbours, their analogies, and word2vec's two file formats."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from blankverse.baselines.vocabulary import words_of
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError, suggest

_QUESTIONS_A_PRODUCT = 256


@dataclass(frozen=True)
class WordVectors:
    words: Sequence[str]
    """Those that training saw, the commonest first."""
    vectors: Float[np.ndarray, "words width"]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], tokenizer: Tokenizer) -> "WordVectors":
        counts, words = arrays["counts"], words_of(tokenizer)
        ids = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return cls([words[index] for index in ids], arrays["inputs"][ids])

    def neighbours(self, plus: Sequence[str], minus: Sequence[str] = (), count: int = 10) -> dict[str, float]:
        """The words nearest by cosine to the sum of some words' unit vectors less others', without those words."""
        added, taken = ([self._place_of(word) for word in words] for words in (plus, minus))
        query = self._units[added].sum(0) - self._units[taken].sum(0)
        cosines = self._units @ query / (np.linalg.norm(query) or 1)
        nearest = np.argsort(-cosines, kind="stable")[: count + len(added) + len(taken)].tolist()
        return dict([(self.words[at], float(cosines[at])) for at in nearest if at not in added + taken][:count])

    def answers(self, questions: Sequence[Sequence[str]]) -> list[bool | None]:
        """Whether b - a + c is nearest to d, for each (a, b, c, d). None if a word is unknown. Case is ignored."""
        commonest = {word.lower(): at for at, word in reversed(list(enumerate(self.words)))}
        spelling: Int[np.ndarray, " words"] = np.array([commonest[word.lower()] for word in self.words])
        places = np.array([[commonest.get(word.lower(), -1) for word in one] for one in questions]).reshape(-1, 4)
        known, answers = np.flatnonzero((places >= 0).all(1)), np.full(len(places), None)
        for first in range(0, len(known), _QUESTIONS_A_PRODUCT):
            a, b, c, d = places[some := known[first : first + _QUESTIONS_A_PRODUCT]].T
            cosines = (self._units[b] - self._units[a] + self._units[c]) @ self._units.T
            cosines[(spelling == a[:, None]) | (spelling == b[:, None]) | (spelling == c[:, None])] = -np.inf
            answers[some] = (spelling[cosines.argmax(1)] == d).tolist()
        return answers.tolist()

    def write(self, path: Path, *, binary: bool) -> None:
        with path.open("wb") as file:
            file.write("{} {}\n".format(*self.vectors.shape).encode())
            # Nine figures are enough to read a float32 back as it was.
            figures = " ".join(["%.9g"] * self.vectors.shape[1])
            for word, vector in zip(self.words, self.vectors.astype("<f4"), strict=True):
                numbers = vector.tobytes() if binary else (figures % tuple(vector.tolist())).encode()
                file.write(word.encode() + b" " + numbers + b"\n")

    @functools.cached_property
    def _units(self) -> Float[np.ndarray, "words width"]:
        return self.vectors / np.maximum(np.linalg.norm(self.vectors, axis=1, keepdims=True), 1e-30)

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {word: at for at, word in enumerate(self.words)}

    def _place_of(self, word: str) -> int:
        place = self._places.get(word, self._places.get(word.lower()))
        if place is None:
            nearest = suggest(word, self.words)
            hint = nearest if nearest.startswith("Did") else "It was rarer than data.min_count, or never occurred."
            raise UserError(f"{word} is not among the model's {len(self.words):,} words. {hint}")
        return place
