"""The settings of n-grams and word2vec, which are fitted by loops of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from blankverse.configs.effects import is_ignored, only, refuse_ineffective, unless
from blankverse.configs.loader import with_overrides
from blankverse.configs.schema import Config, ObjectiveConfig
from blankverse.configs.settings import Count, NonNegative, Positive, Settings
from blankverse.configs.validation import flatten, validate


class BaselineSettings(Settings):
    usual: ClassVar[Mapping[str, Any]] = {}
    """The optimizer's settings that it reads, with their values if they are not given."""
    fixed: ClassVar[tuple[str, ...]] = ()
    ignores: ClassVar[tuple[str, ...]] = (
        *("model.*", "mesh.*", "cluster.*", "run.branch_from", "data.sources.*", "data.stages.*", "checkpoint.best"),
        *("train.microbatches", "train.isolate_documents", "train.z_loss", "train.max_skipped_steps"),
        *("optimizer.name", "optimizer.*decay*", "optimizer.beta?", "optimizer.epsilon", "optimizer.clip_norm"),
        *("log.profile_*", "log.peak_tflops"),
    )


class NgramSettings(BaselineSettings):
    ignores = (*BaselineSettings.ignores, "optimizer.*", "train.batch_size", "data.seq_len")
    fixed = ("train.steps=1",)  # Counting is one step, however many are asked for.

    order: Annotated[Count, Field(le=20)] = 5
    """The tokens in an n-gram, the predicted one included."""
    smoothing: Literal["modified-kneser-ney", "kneser-ney", "add-k"] = "modified-kneser-ney"
    """The first estimates three discounts for each order."""
    discount: Annotated[float, Field(gt=0, le=1), only("objective.smoothing", "kneser-ney")] = 0.75
    """What `kneser-ney` takes from each count."""
    k: Annotated[Positive, only("objective.smoothing", "add-k")] = 1.0
    """What `add-k` adds to each count."""


class Word2VecSettings(BaselineSettings):
    averages: ClassVar[bool]
    """A window's words are one example, and not one each."""

    width: Count = 100
    """Of a word's vector."""
    window: Annotated[Count, Field(le=100)] = 5
    """The most words on each side of a centre."""
    dynamic_window: Annotated[bool, unless("objective.window", 1)] = True
    """Draw each centre's radius from 1 to `window`, so that near words count for more."""
    output: Literal["negative", "hierarchical"] = "negative"
    """Negative sampling, or a softmax along a Huffman tree."""
    negatives: Annotated[Count, Field(le=100), only("objective.output", "negative")] = 5
    """Noise words for each centre."""
    subsample: NonNegative = 1e-3
    """Words that are a larger share of the text than about this are dropped at random. 0 keeps all."""
    epochs: Positive | None = None
    """Passes over the corpus. If set, it outranks `train.steps`, and may rise on resuming."""


_SCHEDULE = {"schedule": "linear", "warmup": 0, "final_ratio": 1e-4, "cooldown": 0.1}


class CbowSettings(Word2VecSettings):
    usual, averages = _SCHEDULE | {"learning_rate": 0.05}, True


class SkipgramSettings(Word2VecSettings):
    usual, averages = _SCHEDULE | {"learning_rate": 0.025}, False


BASELINES: dict[str, type[BaselineSettings]] = {
    "ngram": NgramSettings,
    "cbow": CbowSettings,
    "skipgram": SkipgramSettings,
}

_ONCE_OTHER_DEFAULTS = ("model.remat", "model.scan", "model.loss_chunk")
"""A stored run may hold their earlier defaults. `Config.check_effects` still refuses a value of the user's."""


@dataclass(frozen=True)
class Baseline:
    config: Config
    """With the defaults filled in, so that a stored run does not depend on them."""
    settings: Any
    special_tokens: ClassVar[Sequence[str]] = ("bos", "eos")
    is_task: ClassVar[bool] = False

    @classmethod
    def of(cls, config: Config) -> "Baseline":
        name = config.objective.name
        settings = validate(BASELINES[name], config.objective.model_extra or {}, ("objective",))
        usual = settings.usual
        # Inherited values too, since a neural recipe's learning rate and length would not suit a baseline.
        values, defaults = (flatten(one.model_dump(mode="json")) for one in (config, Config()))
        changed = [key for key in values if values[key] != defaults.get(key) and is_ignored(key, settings)]
        refuse_ineffective(config, [key for key in changed if key not in _ONCE_OTHER_DEFAULTS], settings)
        unset = [f"optimizer.{key}={usual[key]}" for key in usual.keys() - config.optimizer.model_fields_set]
        complete = ObjectiveConfig(name=name, **settings.model_dump(mode="json"))
        return cls(
            with_overrides(config, [*unset, *settings.fixed]).model_copy(update={"objective": complete}), settings
        )

    @property
    def counts_ngrams(self) -> bool:
        return isinstance(self.settings, NgramSettings)


def is_baseline(config: Config) -> bool:
    return config.objective.name in BASELINES
