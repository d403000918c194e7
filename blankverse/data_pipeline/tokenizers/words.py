"""Where words begin, from token ids alone. WordPiece marks what continues a word, and the others what opens one."""

import functools
import re

import numpy as np
from jaxtyping import Bool, Int

from blankverse.data_pipeline.tokenizers.tokenizer import Ids, Tokenizer
from blankverse.errors import UserError

# Chinese and Japanese have no spaces, so each of their tokens is a word, as in BERT.
_OPENS_A_WORD = re.compile(r"[\s\u3001-\u30ff\u3400-\u9fff\uff01-\uff5e]")
_LETTER = re.compile(r"[^\W_]")
_LONGEST_MEAN_WORD = 12
_PROBE = "the unbelievableness of zqxjk"


class Words:
    """A word runs from one space or line break to the next. WordPiece also takes each punctuation mark for one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, spellings = tokenizer, tokenizer.token_texts
        self._opens = np.array([_OPENS_A_WORD.match(text) is not None for text in spellings])
        self.has_letters = np.array([_LETTER.search(text) is not None for text in spellings])
        # A lone space is the front of the word after it. A line break or a tab is not.
        self._closes = np.array([text[-1:].isspace() and text[-1] != " " for text in spellings])

    def starts(self, ids: Int[np.ndarray, "*rows length"]) -> Bool[np.ndarray, "*rows length"]:
        starts = self._opens.take(ids)
        starts[..., 1:] |= self._closes.take(ids[..., :-1])
        return starts

    def require_marks(self, purpose: str) -> None:
        """A tokenizer that hides its words would turn masking by word into masking of whole rows, or of tokens."""
        if self.starts(self._tokenizer.encode(_PROBE))[1:].sum() != _PROBE.count(" "):
            raise UserError(
                f"{purpose} needs to know where words begin, and this tokenizer's tokens do not show it. "
                "Use a WordPiece, SentencePiece or byte-level data.tokenizer."
            )

    def require_in(self, sample: Ids, purpose: str, hint: str) -> None:
        if (size := len(sample) / (1 + self.starts(sample).sum())) > _LONGEST_MEAN_WORD:
            raise UserError(
                f"{purpose} needs words, and this text has a space only every {size:.0f} tokens. "
                f"{hint}, or use a data.tokenizer that was trained on its script."
            )

    @functools.cached_property
    def blanks(self) -> frozenset[int]:
        return frozenset(index for index, text in enumerate(self._tokenizer.token_texts) if text.isspace())

    @functools.cached_property
    def spaced(self) -> dict[int, int]:
        """For a token, the one that is the same with a space before it, where the tokenizer keeps such spaces."""
        if np.array_equal(self._tokenizer.encode("a (a"), self._tokenizer.encode("a(a")):
            return {}
        ids = {text: index for index, text in enumerate(self._tokenizer.token_texts)}
        return {index: ids[f" {text}"] for text, index in ids.items() if f" {text}" in ids}
