"""The `model` section of a config for Bengio's network and for ELMo. Each reads a few of the Transformer's keys."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from blankverse.configs.model import ModelConfig
from blankverse.configs.settings import Count

_COMMON_KEYS = frozenset(
    {"init_from", "preset", "stack", "width", "embedding_width", "min_vocab_size", "bias"}
    | {"dropout", "init", "init_std", "dtype", "loss_chunk"}
)


class NplmConfig(ModelConfig):
    """Bengio's network, in which `window` is the number of words of context and `width` the number of hidden units."""

    is_transformer = False
    used_keys = _COMMON_KEYS | {"window"}
    presets = {  # noqa: RUF012
        "nplm": {"stack": "window", "width": 100, "embedding_width": 30, "window": 4, "bias": True, "init": "fan_in"}
    }

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.window is None:
            raise ValueError("model.stack=window needs model.window, the number of words of context")
        return self

    @property
    def uses_init_std(self) -> bool:
        return True

    @property
    def uses_window(self) -> bool:
        return True


class ElmoConfig(ModelConfig):
    """ELMo, in which `width` is that of both directions together and `ffn_width` is the number of LSTM cells."""

    is_transformer = False
    used_keys = _COMMON_KEYS | {"layers", "ffn_width", "remat", "filters", "word_bytes"}
    presets = {  # noqa: RUF012
        "elmo": {"stack": "lstm", "width": 1024, "layers": 2, "embedding_width": 16, "bias": True, "init": "fan_in"}
    }

    filters: Annotated[tuple[Count, ...], Field(min_length=1)] = (32, 32, 64, 128, 256, 512, 1024)
    """For `stack=lstm`: the number of convolution filters of each width in bytes, starting from width 1."""
    word_bytes: Count = 48
    """For `stack=lstm`: the maximum number of bytes that are read from a word."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.width % 2 or len(self.filters) > self.word_bytes:
            raise ValueError("an lstm needs an even model.width, and no more model.filters than model.word_bytes")
        return self
