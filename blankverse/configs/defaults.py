"""Defaults that are derived from other settings, or taken from the run that is being resumed."""

from collections.abc import Mapping
from typing import Any

from blankverse.configs.effects import Remembered, find_marks
from blankverse.configs.mup import RELATIVE_OPTIMIZERS
from blankverse.configs.schema import Config
from blankverse.configs.settings import Settings
from blankverse.configs.validation import flatten


def derive_learning_rate(config: Config) -> float:
    """Return a peak learning rate that is safe for pretrained weights, given one that was meant for random weights.

    Adam's and Muon's updates have a fixed size, which must shrink as the width grows. Those of Adafactor and LAMB are
    relative to each tensor's scale. Under muP, the rate is that of the base width.
    """
    is_relative, width = config.optimizer.name in RELATIVE_OPTIMIZERS, config.mup.base_width or config.model.width
    rate = min(config.optimizer.learning_rate / 10, 1e-3 if is_relative else 0.04 / width)
    return float(f"{rate:.1e}")


def derive_warmup(config: Config) -> float:
    """Return a recipe's warmup, limited to a tenth of the run if it is a number of steps."""
    warmup = config.optimizer.warmup
    return float(min(warmup, config.train.steps // 10)) if warmup >= 1 and config.train.steps else warmup


def with_stored_defaults(config: Config, stored: Config, objective: Settings | None = None) -> Config:
    """Take from a run's stored config each remembered setting that the user has not given."""
    before, now = (flatten(one.model_dump(mode="json")) for one in (stored, config))
    kept = {
        key: before[key]
        for key in now
        if before.get(key, now[key]) != now[key]
        and config.is_inherited(key)
        and find_marks(Remembered, config, key, objective)
    }
    return with_values(config, kept)


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a config with some values replaced, without validation. They do not count as set by the user."""
    for key, value in values.items():
        section, name = key.split(".")
        config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config
