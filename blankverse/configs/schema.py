"""The schema of a run's config. The attribute docstrings are the reference in docs/settings.md."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    ConfigDict,
    Field,
    PrivateAttr,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from blankverse.configs.data import DataConfig
from blankverse.configs.downstream import DownstreamConfig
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
from blankverse.configs.mup import MupConfig
from blankverse.configs.quantization import Quantization
from blankverse.configs.settings import Count, CountOrZero, Fraction, NonNegative, Positive, Rate, Settings, must_match
from blankverse.configs.validation import Tree, flatten

STALL_SECONDS = 600.0

TrainableRole = Literal["embedding", "matrix", "head", "norm", "bias"]
ProvenanceKind = Literal["recipe", "stored", "user"]

_ADAM, _MUON = unless("optimizer.name", "adafactor"), only("optimizer.name", "muon")
_HAS_PEAK = unless("optimizer.schedule", "cooldown")
_WSD, _RAMP = only("optimizer.schedule", "wsd"), unless("train.ramp_from", None)
_VALIDATES = Needs("data.holdout", lambda config: config.data.has_validation)
_GUARDED = only("train.spike_guard", True)
_EXPERTS = unless("model.experts", None)
_TRANSFORMER = Needs("model.stack", lambda config: config.model.is_transformer)

_PAIRS = [
    ("train.steps", "train.tokens"),
    ("train.ramp_steps", "train.ramp_tokens"),
    ("optimizer.warmup", "optimizer.warmup_tokens"),
    ("optimizer.cooldown", "optimizer.cooldown_tokens"),
]
ALTERNATIVES = dict(_PAIRS) | {second: first for first, second in _PAIRS}
"""Keys that give the same length in different units. Setting one replaces an earlier value of the other."""


class Provenance(NamedTuple):
    """Where a value came from: a recipe, a run's resolved config, or the user's own file or override."""

    kind: ProvenanceKind
    rank: int = 0
    """A later file or override has a higher rank."""


class RunConfig(Settings):
    dir: Annotated[str, Field(min_length=1), TRAINING] = "runs/default"
    """The run folder, on a disk, at `gs://` or at `s3://`. If a loaded config names none: `runs/` and its name."""
    seed: CountOrZero = 0
    """The random seed for the initial weights, the data order, corruption and dropout."""
    cache_dir: str | None = None
    """Directory for token stores and compiled steps. Unset: `$BLANKVERSE_CACHE`, else `~/.cache/blankverse`."""
    branch_from: Annotated[str | None, TRAINING] = None
    """A run, or `RUN/checkpoints/STEP`, whose weights, optimizer state, step and data position this run continues."""

    @field_validator("dir", "branch_from")
    @classmethod
    def _check_checkpoint_path(cls, path: str | None) -> str | None:
        if path is not None and "://" in path and not re.match(r"(gs|s3)://[^/]+/[^/]", path):
            raise ValueError("checkpoints can be kept only on a disk or in a folder of a gs:// or s3:// bucket")
        return path

    @field_validator("cache_dir")
    @classmethod
    def _check_local_path(cls, path: str | None) -> str | None:
        if path is not None and "://" in path:
            raise ValueError("must be a folder on a local or mounted disk, not a URL")
        return path


class ObjectiveConfig(Settings):
    """The `objective` section. Its other keys are validated against the schema of the objective's host half."""

    model_config = ConfigDict(extra="allow")

    name: str = "causal"
    """An [objective](objectives.md), a [task](finetuning.md), an entry point's name, or `package.module:Class`."""


class TrainConfig(Settings):
    steps: Annotated[CountOrZero, TRAINING] = 1000
    """Number of optimizer steps. It may be raised when resuming. 0 only imports `model.init_from`."""
    tokens: Annotated[Count | None, TRAINING] = None
    """The run's length in tokens (batch size times sequence length for each step), in place of `steps`."""
    batch_size: Count = 32
    """Global batch size in rows (sequences), over all devices and micro-batches."""
    microbatches: Count = 1
    """Gradient accumulation: the number of micro-batches per step. It saves memory, and gives the same gradient."""
    ramp_from: Annotated[Count | None, TRAINING] = None
    """The batch size at the start of a [ramp](phases.md#batch-size-ramp). It must divide `batch_size`."""
    ramp_steps: Annotated[Count | None, _RAMP, TRAINING, Remembered()] = None
    """Length of the ramp in steps."""
    ramp_tokens: Annotated[Count | None, _RAMP, TRAINING, Remembered()] = None
    """Length of the ramp in tokens, in place of `ramp_steps`."""
    isolate_documents: Annotated[bool, TRAINING] = True
    """Mask attention between packed documents. `false` trains a causal decoder on each row as one text, as GPT does.

    Validation always keeps documents apart.
    """
    z_loss: Annotated[NonNegative, TRAINING] = 0.0
    """Weight of the z-loss: the squared log-normalizer of each softmax over the vocabulary, added in training."""
    quantization: Annotated[Quantization, _TRANSFORMER, TRAINING] = "none"
    """Run the blocks' [matmuls in 8 bits](scaling.md#8-bit-matmuls), in both passes: FP8 on GPUs, int8 on TPUs."""
    emulate_quantization: Annotated[bool, unless("train.quantization", "none"), TRAINING] = False
    """Allow `quantization` on hardware with no such units, to study its rounding. That is slower than without it."""
    max_skipped_steps: Annotated[CountOrZero, TRAINING] = 0
    """Maximum number of steps in the run that may be skipped because their loss or gradient is not finite."""
    spike_guard: Annotated[bool, TRAINING, Remembered()] = False
    """Skip an update whose loss or gradient norm [spikes](monitoring.md#spike-guard), and stop a run that diverges."""
    spike_sigmas: Annotated[float, Field(ge=2), _GUARDED, TRAINING] = 6.0
    """The number of standard deviations above the mean of the last 128 steps at which a value is a spike."""
    divergence_steps: Annotated[Count, _GUARDED, TRAINING] = 200
    """Stop the run once its loss has been far above its lowest level for this many steps."""
    ema_decay: Annotated[Annotated[Rate, Field(gt=0)] | None, TRAINING] = None
    """Keep an [exponential moving average](runs.md#weight-ema) (EMA) of the weights, with this decay per step."""

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        for key, part in (("microbatches", self.microbatches), ("ramp_from", self.ramp_from or 1)):
            if self.batch_size % part:
                raise ValueError(f"train.{key}={part} must divide train.batch_size={self.batch_size}")
        if self.ramp_from is not None and (self.ramp_steps is None) == (self.ramp_tokens is None):
            raise ValueError("train.ramp_from needs a length. Set one of train.ramp_steps and train.ramp_tokens")
        return self


class OptimizerConfig(Settings):
    name: Literal["adamw", "stable-adamw", "adafactor", "lamb", "muon"] = "adamw"
    """The [optimizer](runs.md#optimizers)."""
    learning_rate: Annotated[NonNegative, _HAS_PEAK, Remembered()] = 3e-4
    """Peak learning rate. With `model.init_from`, a recipe's value is [lowered](configuration.md#derived-defaults)."""
    schedule: Literal["constant", "cosine", "linear", "one_minus_sqrt", "inverse_sqrt", "wsd", "cooldown"] = "cosine"
    """The [learning rate schedule](phases.md#learning-rate-schedules) after the warmup.

    `wsd` (warmup-stable-decay) holds the peak and then decays. `cooldown` decays from the rate at which a phase or a
    branch starts.
    """
    warmup: Annotated[NonNegative, _HAS_PEAK, only("optimizer.warmup_tokens", None), Remembered()] = 0.01
    """Length of the linear warmup: a fraction of the schedule if under 1, otherwise a number of steps."""
    warmup_tokens: Annotated[Count | None, _HAS_PEAK, Remembered()] = None
    """Length of the warmup in tokens, in place of `warmup`."""
    cooldown: Annotated[NonNegative, _WSD, only("optimizer.cooldown_tokens", None)] = 0.1
    """Length of the decay in `wsd`, as a fraction or a number of steps like `warmup`."""
    cooldown_tokens: Annotated[Count | None, _WSD] = None
    """Length of the decay in `wsd` in tokens, in place of `cooldown`."""
    cooldown_shape: Annotated[
        Literal["linear", "cosine", "one_minus_sqrt"], only("optimizer.schedule", "wsd", "cooldown")
    ] = "linear"
    """The shape of the decay in `wsd` and `cooldown`."""
    final_ratio: Annotated[Fraction, unless("optimizer.schedule", "inverse_sqrt", "constant")] = 0.1
    """The final learning rate as a fraction of the peak or, for `cooldown`, of the rate at its start."""
    weight_decay: Annotated[NonNegative, unless("optimizer.decay_roles", ())] = 0.1
    """Decoupled weight decay, which is multiplied by the learning rate."""
    decay_roles: Annotated[tuple[TrainableRole, ...], unless("optimizer.weight_decay", 0)] = (
        "embedding",
        "matrix",
        "head",
    )
    """The parameter roles to which weight decay applies."""
    beta1: Annotated[Rate, _ADAM] = 0.9
    """Decay rate of Adam's first moment (momentum)."""
    beta2: Annotated[Rate, _ADAM] = 0.95
    """Decay rate of Adam's second moment."""
    epsilon: Annotated[Positive, _ADAM] = 1e-8
    """The epsilon in Adam's denominator."""
    muon_momentum: Annotated[Rate, _MUON] = 0.95
    """Muon's Nesterov momentum."""
    muon_size: Annotated[Positive, _MUON] = 0.2
    """The root mean square (RMS) of Muon's updates before the learning rate. AdamW's is about 0.2."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Layer-wise learning rate decay: each layer's rate is this times the rate of the layer above.

    Heads have the full rate, and embeddings the lowest.
    """
    clip_norm: Positive | None = 1.0
    """Gradient clipping: the maximum global gradient norm. `null`: no clipping."""


class MeshConfig(Settings):
    data: int = -1
    """Data parallelism: the number of model replicas. One mesh axis may be -1, and takes the remaining devices."""
    fsdp: int = 1
    """Fully sharded data parallelism: the number of devices that shard the batch, weights and optimizer state."""
    expert: Annotated[int, _EXPERTS] = 1
    """Expert parallelism: the number of devices that shard the experts. For all else, they add to `fsdp`."""
    context: Annotated[int, _TRANSFORMER] = 1
    """[Context parallelism](scaling.md#context-parallelism): the number of devices that shard each row's positions."""
    tensor: int = 1
    """Tensor parallelism: the number of devices that shard the heads, feed-forward networks and vocabulary."""

    @field_validator("*")
    @classmethod
    def _check_size(cls, size: int, info: ValidationInfo) -> int:
        if size < 1 and size != -1:
            raise ValueError("must be at least 1, or -1 for the remaining devices")
        if size == -1 and -1 in info.data.values():
            raise ValueError("only one mesh axis may be -1, and mesh.data is by default. Set the others")
        return size


class ClusterConfig(Settings):
    coordinator: Annotated[str, must_match(r"\S+:\d+", "Give ADDRESS:PORT")] | None = None
    """`ADDRESS:PORT` of host 0. Unset: detected from the environment of a TPU pod, Slurm or Kubernetes."""
    hosts: Count | None = None
    """With `coordinator`: the number of processes (the world size)."""
    host: CountOrZero | None = None
    """With `coordinator`: the index (rank) of this process, from 0."""
    devices: Count | None = None
    """Fail unless the job has this many devices in total. Unset: under Slurm, the number of GPUs allocated."""
    join_seconds: Count = 900
    """Timeout for all hosts to connect at startup."""
    start_seconds: Positive = 3600.0
    """Timeout for each activity before the first step, such as compilation, wherever `stall_seconds` applies."""
    stall_seconds: Positive | None = None
    """Watchdog timeout for a batch, a step or a save. Unset: 600 on several hosts or under `submit`, else none."""
    silence_seconds: Count = 60
    """Heartbeat timeout, after which a silent host is considered dead and the job ends."""

    @model_validator(mode="after")
    def _check_coordinator(self) -> Self:
        if len({self.coordinator is None, self.hosts is None, self.host is None}) > 1:
            raise ValueError("cluster.coordinator, cluster.hosts and cluster.host go together. Set all three")
        if (self.host or 0) >= (self.hosts or 1):
            raise ValueError(f"cluster.host={self.host} counts from 0, so it must be under cluster.hosts={self.hosts}")
        return self


class CheckpointConfig(Settings):
    every: Count | None = 1000
    """Steps between checkpoints. A run also saves at its last step, and when a signal stops it."""
    every_minutes: Positive | None = 30.0
    """Also save when this many minutes have passed since the last checkpoint."""
    keep: Annotated[Count | None, Remembered()] = 3
    """Number of recent checkpoints to keep. `null`: all."""
    keep_every: Annotated[Count | None, Remembered()] = None
    """Also save at multiples of this step, and keep those checkpoints permanently."""
    best: Annotated[
        Annotated[str, must_match("validation_.*", "Name a metric such as validation_loss")] | None, _VALIDATES
    ] = None
    """A metric such as `validation_loss`. The checkpoint with its best value is kept, and commands load that one."""


class LogConfig(Settings):
    every: Count = 10
    """Steps between logs. The first step, the last step and each validation are always logged."""
    tensorboard: bool = True
    """Write TensorBoard events in addition to `metrics.jsonl`."""
    wandb: str | None = None
    """Also log to this Weights & Biases `PROJECT` or `TEAM/PROJECT`. The API key is read from `WANDB_API_KEY`."""
    alert_command: Annotated[str, Field(min_length=1)] | None = None
    """A shell command to [run](monitoring.md#alerts) on a failure, a spike or the finish. Its input is the event."""
    profile_from: Count | None = None
    """The step at which to start a profiler trace of host 0, which is written to the run's `tensorboard/`."""
    profile_steps: Annotated[Count, unless("log.profile_from", None)] = 5
    """Number of steps to trace."""
    peak_tflops: Positive | None = None
    """Peak TFLOP/s of one device, for MFU. Unset: the vendor's specification, or else a timed matrix multiplication."""


class EvalConfig(Settings):
    every: Count | None = 1000
    """Steps between validations. The last step is always validated."""
    max_rows: Count = 2048
    """Maximum number of rows that a validation reads from each text set. Labeled sets are read in full."""


class PhaseConfig(Settings):
    """One entry of `phases`: a length, and sections with the settings that hold from its first step on."""

    model_config = ConfigDict(extra="allow")

    steps: Count | None = None
    tokens: Count | None = None

    @property
    def changes(self) -> Tree:
        """Its settings, by dotted key."""
        return flatten(self.model_extra or {})

    @model_serializer
    def _omit_unset(self) -> Tree:
        return {key: value for key, value in self if value is not None}


class Config(Settings):
    """The settings of a run, as returned by `load_config`. It is frozen, and refuses unknown keys.

    Each attribute is a section, whose keys are listed in docs/settings.md.
    """

    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    model: SerializeAsAny[ModelConfig] = ModelConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    train: TrainConfig = TrainConfig()
    optimizer: Annotated[OptimizerConfig, TRAINING] = OptimizerConfig()
    mup: Annotated[MupConfig, TRAINING] = MupConfig()
    mesh: MeshConfig = MeshConfig()
    cluster: Annotated[ClusterConfig, TRAINING] = ClusterConfig()
    launch: Annotated[LaunchConfig, used_by("plan", "local", "slurm", "gke", "tpu-vm")] = LaunchConfig()
    checkpoint: Annotated[CheckpointConfig, TRAINING] = CheckpointConfig()
    log: Annotated[LogConfig, TRAINING] = LogConfig()
    eval: Annotated[EvalConfig, _VALIDATES, TRAINING] = EvalConfig()
    downstream: Annotated[DownstreamConfig, _TRANSFORMER, TRAINING] = DownstreamConfig()
    phases: Annotated[tuple[PhaseConfig, ...], TRAINING] = ()
    """A list of [phases](phases.md). Each has `steps` or `tokens`, and the settings that change at its start."""

    _provenance: Mapping[str, Provenance] | None = PrivateAttr(None)

    def __eq__(self, other: object) -> bool:
        """Compare the settings, ignoring their provenance."""
        return isinstance(other, Config) and self.__dict__ == other.__dict__

    def with_provenance(self, provenance: Mapping[str, Provenance]) -> Self:
        """Return a copy that records where each key was set. A config that was built in Python has no such record."""
        config = self.model_copy()
        config._provenance = provenance
        return config

    @property
    def provenance(self) -> Mapping[str, Provenance] | None:
        return self._provenance

    @property
    def given(self) -> list[str]:
        """The keys that the user set, in an override or in a file of their own."""
        return [key for key, origin in (self._provenance or {}).items() if origin.kind == "user"]

    def rank(self, key: str) -> int:
        """Return the rank of the file or override that set a key, or 0 for a default."""
        return (self._provenance or {}).get(key, Provenance("recipe")).rank

    def check_effects(self, objective: Settings, keys: Iterable[str] | None = None) -> None:
        """Refuse a setting of the user's that has no effect, unless a later file or override disabled it."""
        keys = self.given if keys is None else keys
        keys = [key for key in keys if self.rank(find_disabling_key(self, key, objective) or key) <= self.rank(key)]
        refuse_ineffective(self, keys, objective)

    def is_inherited(self, key: str) -> bool:
        """Return whether a key's value comes from a recipe or a default."""
        return self._provenance is not None and self._provenance.get(key, Provenance("recipe")).kind == "recipe"

    @field_validator("model", mode="before")
    @classmethod
    def _select_model_class(cls, model: Any) -> Any:
        return select_model_class(model).model_validate(model) if isinstance(model, dict) else model

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        model = self.model
        self.mup.check(model, self.optimizer.name)
        if not self.train.steps and model.init_from is None:
            raise ValueError("train.steps=0: should be greater than 0, unless there is a model.init_from to import")
        if model.positions == "learned" and (model.max_positions or self.data.seq_len) < self.data.seq_len:
            hint = "Lower the first" if model.init_from else "Raise the second, or leave it out"
            raise ValueError(
                f"data.seq_len={self.data.seq_len} is over model.max_positions={model.max_positions}. {hint}"
            )
        return self

    def sized_model(self) -> ModelConfig:
        """Return the model's settings with `max_positions` filled in."""
        return self.model.model_copy(update={"max_positions": max(self.model.max_positions or 0, self.data.seq_len)})
