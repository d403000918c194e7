"""Defaults that are derived from other settings."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from blankverse.configs.mup import RELATIVE_OPTIMIZERS
from blankverse.configs.schema import Config


def derive_learning_rate(config: Config) -> float:
    """Return a peak learning rate that is safe for pretrained weights, given one that was meant for random weights.

    Adam's and Muon's updates have a fixed size, which must shrink as the width grows. Those of Adafactor and LAMB are
    relative to each tensor's scale. Under muP, the rate is that of the base width.
    """
    is_relative, width = config.optimizer.name in RELATIVE_OPTIMIZERS, config.mup.base_width or config.model.width
    rate = min(config.optimizer.learning_rate / 10, 1e-3 if is_relative else 0.04 / width)
    return float(f"{rate:.1e}")


def shorten_inherited_starts(config: Config, tokens: int) -> Config:
    """Limit a recipe's warmup and ramp, if they are counts, to a tenth of a run that has this many tokens."""
    steps, values = config.train.steps, dict[str, float]()
    limits: dict[str, float] = dict.fromkeys(("optimizer.warmup_tokens", "train.ramp_tokens"), max(1, tokens // 10))
    limits |= {"optimizer.warmup": float(steps // 10), "train.ramp_steps": max(1, steps // 10)}
    for key, limit in limits.items():
        value = attrgetter(key)(config) or 0
        if steps and config.is_inherited(key) and value >= 1 and value > limit:
            values[key] = limit
    return with_values(config, values)


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a config with some values replaced, without validation. They do not count as set by the user."""
    for key, value in values.items():
        section, name = key.split(".")
        config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config
