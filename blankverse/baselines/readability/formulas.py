"""The Flesch and Dale-Chall readability formulas, for English.

The counts and the word list come from textstat. Its own scores are not used, because they download a dictionary and
count "dogs" as a hard word although "dog" is an easy one.
"""

import re
from typing import NamedTuple

import pyphen
from textstat import backend

_ENDINGS = (("'s", ""), ("s", ""), ("es", ""), ("ies", "y"), ("ied", "y"), ("ier", "y"), ("iest", "y"), ("ily", "y"))
_SUFFIXES = ("ed", "ing", "er", "est", "ly")
_VOWEL_RUN = re.compile(r"[aeiouy]+")


class TextStatistics(NamedTuple):
    words_per_sentence: float
    syllables_per_word: float
    hard_percent: float

    @classmethod
    def of(cls, text: str) -> "TextStatistics":
        text = " ".join(text.replace("\u2019", "'").split())
        words = backend.selections.list_words(text, lowercase=True, split_hyphens=True)
        size, hyphens = max(len(words), 1), pyphen.Pyphen(lang="en_US", left=1, right=1)
        syllables = sum(_count_syllables(hyphens.inserted(word)) for word in words)
        hard = sum(not is_familiar(word) for word in words)
        return cls(size / max(backend.counts.count_sentences(text), 1), syllables / size, 100 * hard / size)

    @property
    def flesch(self) -> float:
        """The Flesch reading ease. Higher is easier."""
        return 206.835 - 1.015 * self.words_per_sentence - 84.6 * self.syllables_per_word

    @property
    def dale_chall(self) -> float:
        """The Dale-Chall score. Higher is harder."""
        adjustment = 3.6365 if self.hard_percent > 5 else 0.0
        return 0.1579 * self.hard_percent + 0.0496 * self.words_per_sentence + adjustment


def is_familiar(word: str) -> bool:
    """Return whether a word is a number, is on the Dale-Chall list, or is a regular inflection of a word on it."""
    stems = [word, *(word.removesuffix(ending) + restored for ending, restored in _ENDINGS if word.endswith(ending))]
    for stem in (word.removesuffix(suffix) for suffix in _SUFFIXES if word.endswith(suffix)):
        stems += [stem, f"{stem}e"]
        if stem[-1:] == stem[-2:-1]:
            stems.append(stem[:-1])
    return word.isdigit() or not backend.utils.get_lang_easy_words("en").isdisjoint(stems)


def _count_syllables(hyphenated: str) -> int:
    return max(1, sum(_VOWEL_RUN.search(part) is not None for part in hyphenated.split("-")))
