"""The settings of n-grams and word2vec, which have their own training loops."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from blankverse import plugins
from blankverse.configs.effects import is_ignored, only, refuse_ineffective, unless
from blankverse.configs.loader import with_overrides
from blankverse.configs.schema import Config, ObjectiveConfig
from blankverse.configs.settings import Count, NonNegative, Positive, Settings
from blankverse.configs.validation import flatten, validate


class BaselineSettings(Settings):
    optimizer_defaults: ClassVar[Mapping[str, Any]] = {}
    """The optimizer settings that the baseline reads, with its own defaults for them."""
    fixed_overrides: ClassVar[tuple[str, ...]] = ()
    ignores: ClassVar[tuple[str, ...]] = (
        *("model.*", "mesh.*", "cluster.*", "run.branch_from", "data.sources.*", "data.stages.*", "checkpoint.best"),
        *("train.microbatches", "train.isolate_documents", "train.z_loss", "train.max_skipped_steps"),
        *("optimizer.name", "optimizer.*decay*", "optimizer.beta?", "optimizer.epsilon", "optimizer.clip_norm"),
        *("phases", "train.ramp_*", "train.ema_decay", "data.max_epochs"),
        *("mup.*", "log.profile_*", "log.peak_tflops", "log.alert_command"),
        *("train.spike_*", "train.divergence_steps", "downstream.*"),
    )


class NgramSettings(BaselineSettings):
    ignores = (*BaselineSettings.ignores, "optimizer.*", "train.batch_size", "data.seq_len")
    fixed_overrides = ("train.steps=1",)  # Counting is one step, however many are asked for.

    order: Annotated[Count, Field(le=20)] = 5
    """The n-gram order: the number of tokens in an n-gram, including the predicted one."""
    smoothing: Literal["modified-kneser-ney", "kneser-ney", "add-k"] = "modified-kneser-ney"
    """The smoothing method. Modified Kneser-Ney estimates three discounts for each order."""
    discount: Annotated[float, Field(gt=0, le=1), only("objective.smoothing", "kneser-ney")] = 0.75
    """The absolute discount that `kneser-ney` subtracts from each count."""
    k: Annotated[Positive, only("objective.smoothing", "add-k")] = 1.0
    """The pseudocount that `add-k` adds to each count."""


class Word2VecSettings(BaselineSettings):
    is_cbow: ClassVar[bool]
    """Whether a window's words are averaged into one example. In skip-gram, each is an example."""

    width: Count = 100
    """Dimension of the word vectors."""
    window: Annotated[Count, Field(le=100)] = 5
    """Maximum number of context words on each side of the center word."""
    dynamic_window: Annotated[bool, unless("objective.window", 1)] = True
    """Sample each center word's window size from 1 to `window`, which gives nearby words more weight."""
    output: Literal["negative", "hierarchical"] = "negative"
    """Negative sampling, or a hierarchical softmax over a Huffman tree."""
    negatives: Annotated[Count, Field(le=100), only("objective.output", "negative")] = 5
    """Number of negative samples per center word."""
    subsample: NonNegative = 1e-3
    """Subsampling threshold: words whose frequency is above about this are dropped at random. 0 keeps all."""
    epochs: Positive | None = None
    """Number of passes over the corpus. If set, it overrides `train.steps`. It may be raised when resuming."""


_SCHEDULE = {"schedule": "linear", "warmup": 0, "final_ratio": 1e-4, "cooldown": 0.1}


class CbowSettings(Word2VecSettings):
    is_cbow = True
    optimizer_defaults = _SCHEDULE | {"learning_rate": 0.05}


class SkipgramSettings(Word2VecSettings):
    is_cbow = False
    optimizer_defaults = _SCHEDULE | {"learning_rate": 0.025}


BASELINES: dict[str, type[BaselineSettings]] = {
    name: pkgutil.resolve_name(path) for name, path in plugins.STANDALONE.items()
}

_CHANGED_DEFAULTS = ("model.remat", "model.scan", "model.loss_chunk")
"""A stored run may hold earlier defaults of these keys. `Config.check_effects` still refuses a user's value."""


@dataclass(frozen=True)
class Baseline:
    """The baseline that a config names, with its settings validated."""

    config: Config
    """The config with the baseline's defaults filled in, so that a stored run does not depend on them."""
    settings: Any

    @classmethod
    def of(cls, config: Config) -> "Baseline":
        name = config.objective.name
        settings = validate(BASELINES[name], config.objective.model_extra or {}, ("objective",))
        # Refuse inherited values too, since a neural recipe's learning rate and length would not suit a baseline.
        values, defaults = flatten(config.model_dump(mode="json")), flatten(Config().model_dump(mode="json"))
        changed = [key for key in values if values[key] != defaults.get(key) and is_ignored(key, settings)]
        refuse_ineffective(config, [key for key in changed if key not in _CHANGED_DEFAULTS], settings)
        unset = settings.optimizer_defaults.keys() - config.optimizer.model_fields_set
        overrides = [f"optimizer.{key}={settings.optimizer_defaults[key]}" for key in unset]
        config = with_overrides(config, [*overrides, *settings.fixed_overrides])
        objective = ObjectiveConfig(name=name, **settings.model_dump(mode="json"))
        return cls(config.model_copy(update={"objective": objective}), settings)

    def check_effects(self) -> None:
        self.config.check_effects(self.settings)

    @property
    def counts_ngrams(self) -> bool:
        return isinstance(self.settings, NgramSettings)


def is_baseline(config: Config) -> bool:
    return config.objective.name in BASELINES
