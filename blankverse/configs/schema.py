"""Every setting of a run. docs/settings.md is generated from the descriptions here."""

import contextlib
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from blankverse.configs.presets import PRESETS
from blankverse.errors import suggest


def _whole_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    # Lets `train.steps=1e5` through; pydantic still refuses a fraction.
    if isinstance(value, str) and "e" in value.lower():
        with contextlib.suppress(ValueError):
            return float(value)
    return value


Count = Annotated[int, Field(gt=0), BeforeValidator(_whole_number)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]


def share_or_count(value: float, whole: int) -> int:
    """Read a setting that is a share of `whole` when under 1, and otherwise a count."""
    return round(value * whole if value < 1 else value)


class Settings(BaseModel):
    """A frozen group of settings that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class RunConfig(Settings):
    dir: Annotated[str, Field(min_length=1)] = "runs/default"
    """The run folder. A loaded config that names none gets `runs/` and the config's name."""
    seed: CountOrZero = 0
    """Seeds the weights, the order of rows, corruption and dropout."""
    cache_dir: str | None = None
    """Holds token stores and compiled steps. Unset: `$BLANKVERSE_CACHE`, else `~/.cache/blankverse`."""

    @field_validator("dir", "cache_dir")
    @classmethod
    def _is_local(cls, path: str | None) -> str | None:
        if path is not None and "://" in path:
            raise ValueError("must be a folder on a local or mounted disk, not a URL")
        return path


class DataConfig(Settings):
    files: tuple[str, ...] | None = None
    """A path, a folder, a glob or a list of them. Unset: the built-in corpus."""
    text_field: str = "text"
    """The field that holds the text in JSON Lines."""
    encoding: str | None = None
    """The encoding of files that have no byte-order mark. Unset: UTF-8."""
    tokenizer: str | None = None
    """A SentencePiece model, or a folder with a `tokenizer.model`. Unset: train one on first use."""
    vocab_size: Count = 32_000
    """The most tokens that a tokenizer trained on first use may have, special ones included."""
    seq_len: Annotated[Count, Field(ge=4)] = 512
    """Positions in a row; for an encoder-decoder, in its input."""
    holdout: NonNegative = 0.005
    """The end of the corpus that is kept for validation: a share if under 1, else a number of tokens."""

    @field_validator("files", mode="before")
    @classmethod
    def _one_or_many(cls, files: Any) -> Any:
        if files in ("", [], ()):
            raise ValueError("names no file; leave it out to use the built-in corpus")
        return (files,) if isinstance(files, str) else files

    @field_validator("encoding")
    @classmethod
    def _is_encoding(cls, name: str | None) -> str | None:
        try:
            "text".encode(name or "utf-8")
        except LookupError:
            raise ValueError("unknown encoding; try utf-8, latin-1 or cp1252") from None
        return name


class ModelConfig(Settings):
    preset: str = "llama"
    """The family whose settings fill the keys left out: bert, electra, gpt2, llama, t5 or t5-1.1."""
    stack: Literal["encoder", "decoder", "encoder-decoder"] = "decoder"
    """Bidirectional, causal, or one of each joined by cross-attention."""
    width: Count = 768
    """Width of the residual stream."""
    layers: Count = 12
    """Blocks in the stack; for an encoder-decoder, in the encoder."""
    decoder_layers: Count | None = None
    """Blocks in an encoder-decoder's decoder. Unset: `layers`."""
    heads: Count = 12
    """Query heads."""
    kv_heads: Count | None = None
    """Key and value heads, each shared by a group of query heads. Unset: `heads`."""
    head_width: Count | None = None
    """Width of one head. Unset: `width / heads`."""
    ffn_width: Count | None = None
    """Inner width of the feed-forward. Unset: `4 * width`."""
    embedding_width: Count | None = None
    """Width of the embeddings, which are projected if it is not `width`. Unset: `width`."""
    norm: Literal["layer", "rms"] = "rms"
    """LayerNorm or RMSNorm."""
    norm_position: Literal["pre", "post"] = "pre"
    """Normalise each branch's input (and the stack's output), or each residual sum."""
    norm_epsilon: Positive = 1e-6
    """Added to the variance."""
    activation: Literal["gelu", "gelu_tanh", "relu", "silu"] = "silu"
    """`gelu` is the exact form."""
    gated: bool = False
    """Multiply the activation by a second projection (SwiGLU, GeGLU)."""
    bias: bool = False
    """Biases in projections and LayerNorms."""
    positions: Literal["learned", "rotary", "relative"] = "rotary"
    """A learned table, RoPE, or T5's bucketed bias."""
    max_positions: Count | None = None
    """Rows of the learned table, and the context length that an export states. Unset: `data.seq_len`."""
    rope_theta: Positive = 10_000.0
    """Base of the rotary frequencies."""
    relative_buckets: Annotated[Count, Field(ge=4)] = 32
    """Buckets of the relative bias."""
    relative_max_distance: Count = 128
    """The distance from which all keys share the last bucket."""
    window: Count | None = None
    """Self-attention reaches keys at most this far from the query. Unset: no limit."""
    scale_attention: bool = True
    """Divide attention scores by the root of the head width."""
    embedding_norm: bool = False
    """Normalise the summed embeddings."""
    segment_types: CountOrZero = 0
    """Rows of BERT's sentence A/B table."""
    tied_head: bool = False
    """Use the token embeddings as the output projection."""
    scale_output: bool = False
    """Divide the final states by the root of the width, as T5 1.0 does."""
    dropout: Rate = 0.0
    """Dropout on embeddings and residual branches."""
    ffn_dropout: Rate = 0.0
    """Dropout inside the feed-forward and after the final norm, where T5 has it."""
    attention_dropout: Rate = 0.0
    """Dropout on attention weights. Only the `xla` back end has it."""
    init: Literal["normal", "fan_in"] = "normal"
    """Draw weights with deviation `init_std`, or scaled by fan-in as T5 does."""
    init_std: Positive = 0.02
    """See `init`."""
    init_positions: Literal["normal", "sinusoidal"] = "normal"
    """How a learned position table starts. From sinusoids, an encoder finds its neighbours far sooner."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of computation; weights stay in float32. `auto`: bfloat16 on accelerators."""
    attention: Literal["auto", "xla", "splash", "cudnn"] = "auto"
    """The attention back end. `auto`: the platform's kernel wherever it can run."""
    scan: bool = True
    """Compile one block and loop over it, instead of unrolling the stack."""
    remat: Literal["none", "products", "attention", "full"] = "none"
    """What a block keeps for the backward pass: everything, its matrix products, its attention, or its input."""
    loss_chunk: Count = 1024
    """Positions on each device whose logits exist at one time."""

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return PRESETS.get(str(given.get("preset", "llama")), {}) | given

    @field_validator("preset")
    @classmethod
    def _is_preset(cls, preset: str) -> str:
        if preset not in PRESETS:
            raise ValueError(f"unknown preset. {suggest(preset, PRESETS)}")
        return preset

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
        if self.head_width is None and self.width % self.heads:
            raise ValueError(
                f"model.heads={self.heads} does not divide model.width={self.width}; "
                "change one, or set model.head_width"
            )
        if self.heads % self.num_kv_heads:
            raise ValueError(f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}")
        if self.positions == "rotary" and self.head_size % 2:
            raise ValueError(f"rotary positions need an even model.head_width, not {self.head_size}")
        if self.relative_max_distance <= self.relative_buckets // 2:
            raise ValueError("model.relative_max_distance must be over half of model.relative_buckets")
        if self.decoder_layers is not None and self.stack != "encoder-decoder":
            raise ValueError("model.decoder_layers is for an encoder-decoder; set model.layers")
        return self

    @property
    def num_decoder_layers(self) -> int:
        return self.decoder_layers or self.layers

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def ffn_size(self) -> int:
        return self.ffn_width or 4 * self.width

    @property
    def embedding_size(self) -> int:
        return self.embedding_width or self.width


class ObjectiveConfig(Settings):
    """The other keys belong to the objective, whose host half checks them against its own schema."""

    model_config = ConfigDict(extra="allow")

    name: str = "causal"
    """causal, mlm, span, rtd, an entry point's name, or `package.module:Class`."""


class TrainConfig(Settings):
    steps: Count = 1000
    """Updates to make. It may be raised when resuming."""
    batch_size: Count = 32
    """Rows in an update, over all devices and micro-batches."""
    microbatches: Count = 1
    """Passes that an update is split into, to save memory. The gradient is the same."""
    z_loss: NonNegative = 0.0
    """Weight of the squared log-normaliser that is added to every softmax loss in training."""


class OptimizerConfig(Settings):
    name: Literal["adamw", "adafactor"] = "adamw"
    """Adafactor has no momentum, and its steps are relative to each tensor's size."""
    learning_rate: NonNegative = 3e-4
    """The peak of the schedule."""
    schedule: Literal["cosine", "linear", "inverse_sqrt", "wsd"] = "cosine"
    """What follows the warm-up. `wsd` holds the peak and then falls linearly."""
    warmup: NonNegative = 0.01
    """Length of the linear warm-up: a share of `train.steps` if under 1, else a number of steps."""
    cooldown: NonNegative = 0.1
    """Length of the fall in `wsd`, counted like `warmup`."""
    final_ratio: Share = 0.1
    """Where cosine, linear and wsd end, as a share of the peak."""
    weight_decay: NonNegative = 0.1
    """Decoupled decay, multiplied by the learning rate."""
    decay_roles: tuple[Literal["embedding", "matrix", "head", "norm", "bias"], ...] = (
        "embedding",
        "matrix",
        "head",
    )
    """The roles of the parameters that decay."""
    beta1: Rate = 0.9
    """AdamW's momentum."""
    beta2: Rate = 0.95
    """Decay of AdamW's second moment."""
    epsilon: Positive = 1e-8
    """Added to AdamW's denominator."""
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
            raise ValueError("only one mesh axis may be -1, and mesh.data is by default; set the others")
        return size


class CheckpointConfig(Settings):
    every: Count | None = 1000
    """Steps between checkpoints. The last step, and a stop on a signal, are always saved."""
    every_minutes: Positive | None = 30.0
    """Also save when this long has passed since the last checkpoint."""
    keep: Count | None = 3
    """How many of the latest checkpoints are kept. `null`: all."""
    keep_every: Count | None = None
    """Also save multiples of this step, and keep them for good."""


class LogConfig(Settings):
    every: Count = 10
    """Steps between logs. The first and last steps, and each validation, are always logged."""
    tensorboard: bool = True
    """Write TensorBoard events beside `metrics.jsonl`."""
    peak_tflops: Positive | None = None
    """One device's peak, for MFU. Unset: the maker's figure, or else a timed matrix product."""


class EvalConfig(Settings):
    every: Count | None = 1000
    """Steps between validations. The last step is always validated."""
    max_rows: Count = 2048
    """The most held-out rows that a validation reads."""


class Config(Settings):
    """A whole run."""

    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    mesh: MeshConfig = MeshConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    eval: EvalConfig = EvalConfig()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.train.batch_size % self.train.microbatches:
            raise ValueError(
                f"train.microbatches={self.train.microbatches} must divide train.batch_size={self.train.batch_size}"
            )
        if self.model.max_positions is not None and self.model.max_positions < self.data.seq_len:
            raise ValueError(
                f"data.seq_len={self.data.seq_len} is over model.max_positions={self.model.max_positions}; "
                "raise the second, or leave it out"
            )
        return self

    def sized_model(self) -> ModelConfig:
        """The model's settings, with `max_positions` filled in."""
        return self.model.model_copy(update={"max_positions": self.model.max_positions or self.data.seq_len})
