"""Finding word starts from token ids alone. WordPiece marks continuations, and other tokenizers mark starts."""

import functools
import re

import numpy as np
from jaxtyping import Bool, Int

from blankverse.data_pipeline.tokenizers.tokenizer import Ids, Tokenizer
from blankverse.errors import UserError

# Chinese and Japanese have no spaces, so each of their tokens is a word, as in BERT.
_WORD_START = re.compile(r"[\s\u3001-\u30ff\u3400-\u9fff\uff01-\uff5e]")
_LETTER = re.compile(r"[^\W_]")
_MAX_MEAN_WORD_TOKENS = 12
_PROBE = "the unbelievableness of zqxjk"


class Words:
    """A tokenizer's word boundaries. Words are separated by whitespace and, in WordPiece, by punctuation."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        texts = tokenizer.token_texts
        self._opens = np.array([_WORD_START.match(text) is not None for text in texts])
        self.has_letters = np.array([_LETTER.search(text) is not None for text in texts])
        # A lone space belongs to the word after it, but a line break or a tab does not.
        self._closes = np.array([text[-1:].isspace() and text[-1] != " " for text in texts])

    def starts(self, ids: Int[np.ndarray, "*rows length"]) -> Bool[np.ndarray, "*rows length"]:
        starts = self._opens.take(ids)
        starts[..., 1:] |= self._closes.take(ids[..., :-1])
        return starts

    def require_marks(self, purpose: str) -> None:
        """Reject a tokenizer that hides word starts, with which whole-word masking would mask whole rows or tokens."""
        if self.starts(self._tokenizer.encode(_PROBE))[1:].sum() != _PROBE.count(" "):
            raise UserError(
                f"{purpose} needs to know where words begin, and this tokenizer's tokens do not show it. "
                "Use a WordPiece, SentencePiece or byte-level data.tokenizer."
            )

    def require_in(self, sample: Ids, purpose: str, hint: str) -> None:
        """Reject a sample of text whose words are too long on average to be real words."""
        if (size := len(sample) / (1 + self.starts(sample).sum())) > _MAX_MEAN_WORD_TOKENS:
            raise UserError(
                f"{purpose} needs words, and this text has a space only every {size:.0f} tokens. "
                f"{hint}, or use a data.tokenizer that was trained on its script."
            )

    @functools.cached_property
    def blanks(self) -> frozenset[int]:
        return frozenset(index for index, text in enumerate(self._tokenizer.token_texts) if text.isspace())

    @functools.cached_property
    def spaced(self) -> dict[int, int]:
        """Maps each token to its variant with a leading space. It is empty if the tokenizer discards such spaces."""
        if np.array_equal(self._tokenizer.encode("a (a"), self._tokenizer.encode("a(a")):
            return {}
        ids = {text: index for index, text in enumerate(self._tokenizer.token_texts)}
        return {index: ids[f" {text}"] for text, index in ids.items() if f" {text}" in ids}
