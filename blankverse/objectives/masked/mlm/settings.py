"""The settings of masked LM, which the objectives that build on it share."""

from typing import Annotated, Literal, Self

import pydantic

from blankverse.configs.effects import only, unless
from blankverse.configs.settings import Count, Fraction, Settings

Masking = Literal["token", "word", "ngram", "span", "nth-word"]
PairFormat = Literal["segment-pair", "sentence-pair"]
Format = Literal["documents", "doc-sentences", "full-sentences", PairFormat]


class MlmSettings(Settings):
    masking: Masking = "token"
    """What is selected at a time: a token, a word, ALBERT's n-gram, SpanBERT's span, or every nth word."""
    rate: Annotated[float, pydantic.Field(gt=0, le=1), unless("objective.masking", "nth-word")] = 0.15
    """The share of a row's tokens that is selected. CLS and SEP count towards it but are never selected."""
    max_predictions: Count | None = None
    """The most positions selected in a row. Unset: no cap; for `nth-word`, twice what is expected."""
    max_words: Annotated[Count | None, only("objective.masking", "ngram", "span")] = None
    """The longest n-gram or span. Unset: 3 and 10."""
    span_stop: Annotated[float, pydantic.Field(gt=0, le=1), only("objective.masking", "span")] = 0.2
    """The chance that a span ends after each word."""
    nth: Annotated[Count, only("objective.masking", "nth-word")] = 5
    """For `nth-word`, in place of `rate`."""
    copies: Count | None = None
    """Static masking: each row has this many forms, which it takes in turn. Unset: a new one in each epoch."""
    mask_share: Fraction = 0.8
    """The chance that a selected token becomes MASK."""
    random_share: Fraction = 0.1
    """The chance that it becomes a random ordinary token. Otherwise it stays."""
    format: Format = "documents"
    """How text is laid out: cut anywhere, or in one of RoBERTa's four formats of whole sentences."""
    sentence_slack: Annotated[Count | None, unless("objective.format", "documents")] = None
    """The most tokens that move to the next row to keep a sentence whole. Unset: an eighth of a row, up to 48."""
    short_share: Annotated[Fraction, only("objective.format", "segment-pair")] = 0.1
    """For `segment-pair`: the chance that a text makes two shorter pairs."""

    @pydantic.model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.mask_share + self.random_share > 1:
            raise ValueError("objective.mask_share and objective.random_share add up to more than 1. Lower one")
        return self

    @property
    def has_pairs(self) -> bool:
        return self.format in ("segment-pair", "sentence-pair")
