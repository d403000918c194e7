"""Every setting of a run. docs/settings.md is generated from the descriptions here."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, PrivateAttr, SerializeAsAny, ValidationInfo, field_validator, model_validator

from blankverse.configs.data import DataConfig
from blankverse.configs.effects import (
    TRAINING,
    Needs,
    Remembered,
    find_disabling_key,
    only,
    refuse_ineffective,
    unless,
    used_by,
)
from blankverse.configs.launch import LaunchConfig
from blankverse.configs.model import ModelConfig, select_model_class
from blankverse.configs.settings import Count, CountOrZero, Fraction, NonNegative, Positive, Rate, Settings, must_match

STALL_SECONDS = 600.0

TrainableRole = Literal["embedding", "matrix", "head", "norm", "bias"]
ProvenanceKind = Literal["recipe", "stored", "user"]

_ADAM, _MUON = unless("optimizer.name", "adafactor"), only("optimizer.name", "muon")
_HAS_A_PEAK = unless("optimizer.schedule", "cooldown")
_VALIDATES = Needs("data.holdout", lambda config: config.data.has_validation)


class Provenance(NamedTuple):
    """Where a value came from: a recipe, a run's resolved config, or the user's own file or override."""

    kind: ProvenanceKind
    rank: int = 0
    """A later layer has a higher rank."""


class RunConfig(Settings):
    dir: Annotated[str, Field(min_length=1), TRAINING] = "runs/default"
    """The run folder, on a disk or at `gs://`. A loaded config that names none gets `runs/` and the config's name."""
    seed: CountOrZero = 0
    """Seeds the weights, the order of rows, corruption and dropout."""
    cache_dir: str | None = None
    """Holds token stores and compiled steps. Unset: `$BLANKVERSE_CACHE`, else `~/.cache/blankverse`."""
    branch_from: Annotated[str | None, TRAINING] = None
    """A run, or `RUN/checkpoints/STEP`, to go on from: its weights, optimizer, step and place in each source."""

    @field_validator("dir", "branch_from")
    @classmethod
    def _can_hold_checkpoints(cls, path: str | None) -> str | None:
        if path is not None and "://" in path and not re.match(r"gs://[^/]+/[^/]", path):
            raise ValueError("checkpoints can be kept only on a disk or in a folder of a gs:// bucket")
        return path

    @field_validator("cache_dir")
    @classmethod
    def _is_local(cls, path: str | None) -> str | None:
        if path is not None and "://" in path:
            raise ValueError("must be a folder on a local or mounted disk, not a URL")
        return path


class ObjectiveConfig(Settings):
    """The other keys belong to the objective, whose host half checks them against its own schema."""

    model_config = ConfigDict(extra="allow")

    name: str = "causal"
    """An [objective](objectives.md), a [task](finetuning.md), an entry point's name, or `package.module:Class`."""


class TrainConfig(Settings):
    steps: Annotated[CountOrZero, TRAINING] = 1000
    """Updates to make. It may be raised when resuming. 0 only imports `model.init_from`."""
    batch_size: Count = 32
    """Rows in an update, over all devices and micro-batches."""
    microbatches: Count = 1
    """Passes that an update is split into, to save memory. The gradient is the same."""
    isolate_documents: Annotated[bool, TRAINING] = True
    """`false` trains a causal decoder on each row as one text, as GPT does. Validation still keeps documents apart."""
    z_loss: Annotated[NonNegative, TRAINING] = 0.0
    """Weight of the squared log-normaliser that is added in training to a softmax over the vocabulary."""
    max_skipped_steps: Annotated[CountOrZero, TRAINING] = 0
    """How many steps of the run may make no update because their loss or gradient is not finite."""


class OptimizerConfig(Settings):
    name: Literal["adamw", "adafactor", "lamb", "muon"] = "adamw"
    """See [Optimizers](runs.md#optimizers)."""
    learning_rate: Annotated[NonNegative, _HAS_A_PEAK, Remembered()] = 3e-4
    """The peak of the schedule. With `model.init_from`, a recipe's is [lowered](configuration.md#derived-defaults)."""
    schedule: Literal["cosine", "linear", "inverse_sqrt", "wsd", "cooldown"] = "cosine"
    """After the warm-up. `wsd` holds the peak, then falls linearly. `cooldown` falls linearly from a branch's start."""
    warmup: Annotated[NonNegative, _HAS_A_PEAK, Remembered()] = 0.01
    """Length of the linear warm-up: a share of `train.steps` if under 1, else a number of steps."""
    cooldown: Annotated[NonNegative, only("optimizer.schedule", "wsd")] = 0.1
    """Length of the fall in `wsd`, counted like `warmup`."""
    final_ratio: Annotated[Fraction, unless("optimizer.schedule", "inverse_sqrt")] = 0.1
    """Where cosine, linear and wsd end, as a share of the peak; and cooldown, as a share of its start."""
    weight_decay: Annotated[NonNegative, unless("optimizer.decay_roles", ())] = 0.1
    """Decoupled decay, multiplied by the learning rate."""
    decay_roles: Annotated[tuple[TrainableRole, ...], unless("optimizer.weight_decay", 0)] = (
        "embedding",
        "matrix",
        "head",
    )
    """The roles of the parameters that decay."""
    beta1: Annotated[Rate, _ADAM] = 0.9
    """AdamW's momentum."""
    beta2: Annotated[Rate, _ADAM] = 0.95
    """Decay of AdamW's second moment."""
    epsilon: Annotated[Positive, _ADAM] = 1e-8
    """Added to AdamW's denominator."""
    muon_momentum: Annotated[Rate, _MUON] = 0.95
    """Muon's momentum, in Nesterov's form."""
    muon_size: Annotated[Positive, _MUON] = 0.2
    """The root mean square of Muon's steps, before the learning rate. AdamW's are about 0.2."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each block's rate is this times that of the one above it. Heads have the full rate, and embeddings the least."""
    clip_norm: Positive | None = 1.0
    """The largest global gradient norm. `null`: no clipping."""


class MeshConfig(Settings):
    data: int = -1
    """Replicas of the model. One axis may be -1, and takes the devices that the others leave."""
    fsdp: int = 1
    """Devices that split the batch and share one copy of the weights and optimizer state."""
    tensor: int = 1
    """Devices that split heads, feed-forwards and the vocabulary."""

    @field_validator("data", "fsdp", "tensor")
    @classmethod
    def _is_size(cls, size: int, info: ValidationInfo) -> int:
        if size < 1 and size != -1:
            raise ValueError("must be at least 1, or -1 for the devices left over")
        if size == -1 and -1 in info.data.values():
            raise ValueError("only one mesh axis may be -1, and mesh.data is by default. Set the others")
        return size


class ClusterConfig(Settings):
    coordinator: Annotated[str, must_match(r"\S+:\d+", "Give ADDRESS:PORT")] | None = None
    """`ADDRESS:PORT` of host 0. Unset: the hosts are found from the variables of TPU pods, Slurm or Kubernetes."""
    hosts: Count | None = None
    """With `coordinator`: the number of processes."""
    host: CountOrZero | None = None
    """With `coordinator`: this process's number, from 0."""
    devices: Count | None = None
    """Stop unless the job has this many devices in all. Unset: under Slurm, the GPUs that it was given."""
    join_seconds: Count = 900
    """How long the hosts wait for each other at the start."""
    start_seconds: Positive = 3600.0
    """The longest that a phase before the first step may take, such as compiling, where `stall_seconds` applies."""
    stall_seconds: Positive | None = None
    """The longest wait for a batch, a step or a save. Unset: 600 on several hosts or under `submit`, else no limit."""
    silence_seconds: Count = 60
    """A host that has sent no heartbeat for this long is dead, and the job ends."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if len({self.coordinator is None, self.hosts is None, self.host is None}) > 1:
            raise ValueError("cluster.coordinator, cluster.hosts and cluster.host go together. Set all three")
        if (self.host or 0) >= (self.hosts or 1):
            raise ValueError(f"cluster.host={self.host} counts from 0, so it must be under cluster.hosts={self.hosts}")
        return self


class CheckpointConfig(Settings):
    every: Count | None = 1000
    """Steps between checkpoints. The last step, and a stop on a signal, are always saved."""
    every_minutes: Positive | None = 30.0
    """Also save when this long has passed since the last checkpoint."""
    keep: Annotated[Count | None, Remembered()] = 3
    """How many of the latest checkpoints are kept. `null`: all."""
    keep_every: Annotated[Count | None, Remembered()] = None
    """Also save multiples of this step, and keep them for good."""
    best: Annotated[
        Annotated[str, must_match("validation_.*", "Name a figure such as validation_loss")] | None, _VALIDATES
    ] = None
    """A figure such as `validation_loss`. The step with its best value is kept, and is the one that commands use."""


class LogConfig(Settings):
    every: Count = 10
    """Steps between logs. The first and last steps, and each validation, are always logged."""
    tensorboard: bool = True
    """Write TensorBoard events beside `metrics.jsonl`."""
    wandb: str | None = None
    """Also log to this Weights & Biases `PROJECT` or `TEAM/PROJECT`. The key comes from `WANDB_API_KEY`."""
    profile_from: Count | None = None
    """The first step of a trace of host 0, which goes in the run folder's `tensorboard/`."""
    profile_steps: Annotated[Count, unless("log.profile_from", None)] = 5
    """The steps in that trace."""
    peak_tflops: Positive | None = None
    """One device's peak, for MFU. Unset: the maker's figure, or else a timed matrix product."""


class EvalConfig(Settings):
    every: Count | None = 1000
    """Steps between validations. The last step is always validated."""
    max_rows: Count = 2048
    """The most rows that a validation reads of each set of text. Labelled sets are read whole."""


class Config(Settings):
    """A whole run."""

    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    model: SerializeAsAny[ModelConfig] = ModelConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    train: TrainConfig = TrainConfig()
    optimizer: Annotated[OptimizerConfig, TRAINING] = OptimizerConfig()
    mesh: MeshConfig = MeshConfig()
    cluster: Annotated[ClusterConfig, TRAINING] = ClusterConfig()
    launch: Annotated[LaunchConfig, used_by("plan", "local", "slurm", "gke", "tpu-vm")] = LaunchConfig()
    checkpoint: Annotated[CheckpointConfig, TRAINING] = CheckpointConfig()
    log: Annotated[LogConfig, TRAINING] = LogConfig()
    eval: Annotated[EvalConfig, _VALIDATES, TRAINING] = EvalConfig()

    _layers: Mapping[str, Provenance] | None = PrivateAttr(None)

    def __eq__(self, other: object) -> bool:
        """Compare the settings, wherever they came from."""
        return isinstance(other, Config) and self.__dict__ == other.__dict__

    def with_layers(self, layers: Mapping[str, Provenance]) -> Self:
        """Record which layer set each key. A config that was built in Python has no such record."""
        config = self.model_copy()
        config._layers = layers
        return config

    @property
    def layers(self) -> Mapping[str, Provenance] | None:
        return self._layers

    @property
    def given(self) -> list[str]:
        """The keys that the user set, in an override or in a file of their own."""
        return [key for key, layer in (self._layers or {}).items() if layer.kind == "user"]

    def rank(self, key: str) -> int:
        return (self._layers or {}).get(key, Provenance("recipe")).rank

    def check_effects(self, objective: Settings) -> None:
        """Refuse a setting of the user's that has no effect, unless a later file or override switched it off."""
        ranks = {key: layer.rank for key, layer in (self._layers or {}).items()}
        keys = [
            key for key in self.given if ranks.get(find_disabling_key(self, key, objective) or key, 0) <= ranks[key]
        ]
        refuse_ineffective(self, keys, objective)

    def is_inherited(self, key: str) -> bool:
        """Whether a key has a recipe's value or a default."""
        return self._layers is not None and self._layers.get(key, Provenance("recipe")).kind == "recipe"

    @field_validator("model", mode="before")
    @classmethod
    def _select_model_class(cls, model: Any) -> Any:
        return select_model_class(model).model_validate(model) if isinstance(model, dict) else model

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.train.batch_size % self.train.microbatches:
            raise ValueError(
                f"train.microbatches={self.train.microbatches} must divide train.batch_size={self.train.batch_size}"
            )
        if self.optimizer.schedule == "cooldown" and self.run.branch_from is None:
            raise ValueError("optimizer.schedule=cooldown ends a branch. Set run.branch_from, or use wsd")
        model = self.model
        if not self.train.steps and model.init_from is None:
            raise ValueError("train.steps=0: should be greater than 0, unless there is a model.init_from to import")
        if model.positions == "learned" and (model.max_positions or self.data.seq_len) < self.data.seq_len:
            hint = "Lower the first" if model.init_from else "Raise the second, or leave it out"
            raise ValueError(
                f"data.seq_len={self.data.seq_len} is over model.max_positions={model.max_positions}. {hint}"
            )
        return self

    def sized_model(self) -> ModelConfig:
        """The model's settings, with `max_positions` filled in."""
        return self.model.model_copy(update={"max_positions": max(self.model.max_positions or 0, self.data.seq_len)})
