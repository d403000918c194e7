"""The settings under `model`: one configurable Transformer, of which each family is a preset."""

import functools
import pkgutil
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic.fields import FieldInfo

from blankverse import plugins
from blankverse.configs.effects import TRAINING, Needs, Remembered, only, unless
from blankverse.configs.presets import PRESETS
from blankverse.configs.settings import Count, CountOrZero, NonNegative, Positive, Rate, Settings, must_be, must_match
from blankverse.errors import suggest

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
Remat = Literal["none", "products", "attention", "full"]

DEFAULT_LOSS_CHUNK = 1024

ROUTER_TRAINING_KEYS = frozenset({"balance_loss", "router_z_loss", "router_bias_rate"})

RUN_KEYS = ROUTER_TRAINING_KEYS | {
    *("init_from", "dropout", "ffn_dropout", "attention_dropout"),
    *("dtype", "attention", "grouped_matmul", "scan", "remat", "loss_chunk"),
}
"""The keys that say how a run trains a model. The others are its architecture, which `init_from` supplies."""

CONTEXT_KEYS = frozenset(
    {"rope_theta", "rope_scaling", "rope_factor", "rope_original_positions", "rope_turns"}
    | {"window", "encoder_window", "window_pattern", "global_every", "global_first"}
    | {"window_rope_theta", "window_rope_scaling"}
)
"""The keys that change how far a model attends without changing any parameter's shape."""

UPCYCLING_KEYS = frozenset({"experts", "experts_per_token", "shared_experts", "dense_layers", "router", "router_scale"})
"""The keys that turn a dense model into a mixture of experts that computes the same function."""

_ROPE_HINT = "Use the letters R and N, with at least one R, as in RRRN"
_WINDOW_HINT = "Use the letters L and G, with at least one L, as in LLLG"

_LEARNED, _ROTARY, _RELATIVE = (only("model.positions", kind) for kind in ("learned", "rotary", "relative"))
_BLENDED = only("model.rope_scaling", "llama3", "yarn")
_WINDOWED = unless("model.window", None)
_DENSE_HEAD = Needs("model.stack", lambda config: config.model.has_dense_head)
_SAME_WIDTH = Needs("model.embedding_width", lambda config: config.model.embedding_size == config.model.width)
_USES_INIT_STD = Needs("model.init", lambda config: config.model.uses_init_std)
_USES_ROPE_THETA = Needs("model.window_rope_theta", lambda config: config.model.uses_rope_theta)
_USES_WINDOW = Needs("model.global_first", lambda config: config.model.uses_window)
_NO_PATTERN = only("model.window_pattern", None)
_TWO_STACKS = only("model.stack", "encoder-decoder")
_SCALES_ROPE = unless("model.rope_scaling", "none")
_EXPERTS = unless("model.experts", None)
_USES_FFN_WIDTH = Needs("model.expert_width", lambda config: config.model.uses_ffn_width)


class ModelConfig(Settings):
    """A Transformer. Each stack in `plugins.STACKS` has a subclass, which `select_model_class` picks."""

    is_transformer: ClassVar[bool] = True
    used_keys: ClassVar[frozenset[str] | None] = None
    """For a subclass: the only keys that have an effect."""
    presets: ClassVar[Mapping[str, dict[str, Any]]] = PRESETS

    init_from: Annotated[Annotated[str, Field(min_length=1)] | None, TRAINING] = None
    """A pretrained model to start from, with its architecture and tokenizer: a hub name, a model folder or a run."""
    preset: str = "llama"
    """The model family, whose [values](#presets) fill the keys that are not set."""
    stack: str = "decoder"
    """`encoder` (bidirectional), `decoder` (causal), `encoder-decoder`, or a [plug-in's](baselines.md) stack."""
    width: Count = 768
    """Hidden size: the width of the residual stream."""
    layers: Count = 12
    """Number of layers. In an encoder-decoder, the number of encoder layers."""
    decoder_layers: Annotated[Count | None, _TWO_STACKS] = None
    """Number of decoder layers in an encoder-decoder. Unset: `layers`."""
    shared_layers: bool = False
    """Share one set of parameters across all layers of a stack, as ALBERT does."""
    heads: Count = 12
    """Number of attention (query) heads."""
    kv_heads: Count | None = None
    """Number of key and value heads, for grouped-query attention (GQA). Unset: `heads`."""
    head_width: Count | None = None
    """Dimension of each attention head. Unset: `width / heads`."""
    ffn_width: Annotated[Count | None, _USES_FFN_WIDTH] = None
    """Intermediate size of the feed-forward network (MLP). Unset: `4 * width`."""
    experts: Annotated[Count, Field(ge=2)] | None = None
    """Make each feed-forward network a [mixture](scaling.md#mixture-of-experts) of this many experts (MoE)."""
    experts_per_token: Annotated[Count, _EXPERTS] = 2
    """Number of experts that the router chooses for each token (top-k)."""
    expert_width: Annotated[Count | None, _EXPERTS] = None
    """Intermediate size of each expert. Unset: `ffn_width`."""
    shared_experts: Annotated[CountOrZero, _EXPERTS] = 0
    """Number of further experts that every token uses, with weight 1."""
    dense_layers: Annotated[CountOrZero, _EXPERTS] = 0
    """Number of initial layers of each stack that keep a dense feed-forward network."""
    router: Annotated[Literal["softmax", "sigmoid"], _EXPERTS] = "softmax"
    """How experts are scored. `sigmoid` is DeepSeek-V3's: it chooses with a bias that is updated to even the load."""
    router_normalize: Annotated[bool, _EXPERTS] = True
    """Rescale the weights of a token's chosen experts to add up to 1 (`norm_topk_prob`)."""
    router_scale: Annotated[Positive, _EXPERTS] = 1.0
    """A factor on the weights of the chosen experts. DeepSeek-V3 uses 2.5."""
    balance_loss: Annotated[NonNegative | None, _EXPERTS, TRAINING] = None
    """Weight of the router's load-balancing loss. Unset: 0.01, or 0.0001 with `router=sigmoid`."""
    router_z_loss: Annotated[NonNegative, _EXPERTS, only("model.router", "softmax"), TRAINING] = 0.001
    """Weight of the squared log-normalizer of the router's softmax."""
    router_bias_rate: Annotated[NonNegative, _EXPERTS, only("model.router", "sigmoid"), TRAINING] = 0.001
    """How far an expert's selection bias moves in each step: up if its load was under the mean, and down if over."""
    embedding_width: Count | None = None
    """Width of the token embeddings, which are projected to `width` if they differ. Unset: `width`."""
    embedding_projection: Annotated[bool, _SAME_WIDTH] = False
    """Project the embeddings even if they already have the model's width."""
    scale_embeddings: bool = False
    """Multiply the token embeddings by the square root of their width, as Gemma does."""
    separate_embeddings: Annotated[bool, _TWO_STACKS] = False
    """Give an encoder-decoder's decoder its own embeddings, to which a tied head is tied."""
    min_vocab_size: Count | None = None
    """Minimum size of the model's vocabulary, even if the tokenizer has fewer tokens."""
    norm: Literal["layer", "rms"] = "rms"
    """LayerNorm or RMSNorm."""
    norm_position: Literal["pre", "post", "sandwich", "output"] = "pre"
    """What is normalized: each sublayer's input (`pre`), its output (`output`), both (`sandwich`) or the sum (`post`).

    All but `post` also normalize the stack's output.
    """
    zero_centered_norm: bool = False
    """Multiply by 1 + a norm's weight, which starts at 0, as Gemma does."""
    norm_epsilon: Positive = 1e-6
    """The epsilon that a norm adds to the variance."""
    first_norm: bool = True
    """In a pre-norm stack, also normalize the input of the first layer's attention. ModernBERT does not."""
    qk_norm: bool = False
    """Normalize each head's queries and keys before RoPE (QK-norm)."""
    qk_norm_across_heads: Annotated[bool, only("model.qk_norm", True)] = False
    """Apply QK-norm to all the heads together, as OLMo 2 does."""
    activation: Activation = "silu"
    """Activation of the feed-forward network. `gelu` is exact, and `gelu_tanh` is the tanh approximation."""
    head_activation: Annotated[Activation | None, _DENSE_HEAD] = None
    """Activation inside the vocabulary (LM) head. Unset: `activation`."""
    head_dense: Annotated[bool, only("model.stack", "encoder"), _SAME_WIDTH] = True
    """Begin an encoder's vocabulary head with a dense layer and a norm. XLNet does not."""
    gated: bool = False
    """Use a gated feed-forward network (SwiGLU, GeGLU)."""
    bias: bool = False
    """Add biases to the linear layers and LayerNorms."""
    attention_bias: Literal["none", "qkv", "all"] | None = None
    """Which attention projections have biases: `none`, `qkv` (all but the output) or `all`. Unset: follows `bias`."""
    positions: Literal["learned", "rotary", "relative", "transformer-xl"] = "rotary"
    """Position encoding: a learned table, RoPE, T5's relative bias, or XLNet's relative attention with segments."""
    max_positions: Count | None = None
    """Size of the learned position table, and the context length that an export declares. Unset: `data.seq_len`."""
    position_offset: Annotated[CountOrZero, _LEARNED] = 0
    """Number of unused rows at the start of the learned position table, as in RoBERTa's checkpoints."""
    position_skips_pad_id: Annotated[bool, _LEARNED, unless("model.position_offset", 0), Remembered()] = False
    """As in RoBERTa, a token with the id `position_offset - 1` uses that row and does not advance the position."""
    rope_theta: Annotated[Positive, _ROTARY, _USES_ROPE_THETA] = 10_000.0
    """Base of the RoPE frequencies."""
    rope_scaling: Annotated[Literal["none", "linear", "llama3", "yarn"], _ROTARY, unless("model.rope_factor", 1)] = (
        "none"
    )
    """How RoPE is extended to a longer context: by interpolating all frequencies, or the low ones (Llama 3, YaRN)."""
    rope_factor: Annotated[float, Field(ge=1), _ROTARY, _SCALES_ROPE] = 1.0
    """The RoPE scaling factor, by which the interpolated frequencies are divided."""
    rope_original_positions: Annotated[Count | None, _ROTARY, _BLENDED] = None
    """For `llama3` and `yarn`: the context length before scaling."""
    rope_turns: Annotated[tuple[Positive, Positive] | None, _ROTARY, _BLENDED] = None
    """Low and high frequency factors (YaRN's `beta_slow` and `beta_fast`), in rotations per original context.

    Frequencies below the first are interpolated, and those above the second are unchanged. Unset: [1, 4], or [1, 32]
    for `yarn`.
    """
    rope_pattern: Annotated[Annotated[str, must_match("[RN]*R[RN]*", _ROPE_HINT)] | None, _ROTARY] = None
    """Which layers use RoPE (`R`) and which have no positions (`N`), repeated through the stack, as in `RRRN`."""
    relative_buckets: Annotated[Count, Field(ge=4), _RELATIVE] = 32
    """Number of buckets of the relative position bias."""
    relative_max_distance: Annotated[Count, _RELATIVE] = 128
    """The distance beyond which all keys share the last bucket."""
    window: Annotated[Count | None, _USES_WINDOW] = None
    """Sliding window attention: the maximum distance from a query to a key. Unset: no limit."""
    encoder_window: Annotated[Count | None, _TWO_STACKS, _WINDOWED] = None
    """The sliding window of an encoder-decoder's encoder. Unset: `window`."""
    window_pattern: Annotated[Annotated[str, must_match("[LG]*L[LG]*", _WINDOW_HINT)] | None, _WINDOWED] = None
    """Which layers use the window (`L`) and which are global (`G`), repeated through the stack, as in `LLLG`."""
    global_every: Annotated[Count | None, _WINDOWED, _NO_PATTERN] = None
    """Layers 0, n, 2n and so on use global attention in place of the sliding window."""
    global_first: Annotated[CountOrZero, _WINDOWED, _NO_PATTERN] = 0
    """Number of initial layers that use global attention in place of the sliding window."""
    window_rope_theta: Annotated[Positive | None, _ROTARY, _WINDOWED] = None
    """Base of the RoPE frequencies in sliding window layers. Unset: `rope_theta`."""
    window_rope_scaling: Annotated[bool, _ROTARY, _WINDOWED, _SCALES_ROPE] = True
    """Apply `rope_scaling` in sliding window layers too."""
    scale_attention: bool = True
    """Divide the attention scores by the square root of the head width."""
    attention_scale_width: Annotated[Count | None, only("model.scale_attention", True)] = None
    """Divide by the square root of this number instead (Gemma's `query_pre_attn_scalar`). Unset: the head width."""
    attention_soft_cap: Positive | None = None
    """Soft-cap the attention scores: s becomes c * tanh(s / c). Every backend but cuDNN's supports it."""
    logit_soft_cap: Positive | None = None
    """Soft-cap the vocabulary head's logits in the same way."""
    scale_by_layer: bool = False
    """Also divide the attention scores by the layer's number, counted from 1."""
    embedding_norm: bool = False
    """Apply a norm to the summed embeddings."""
    segment_types: CountOrZero = 0
    """Number of token type embeddings (BERT's sentence A and B)."""
    tied_head: bool = False
    """Tie the output projection to the token embeddings."""
    scale_output: bool = False
    """Divide the final hidden states by the square root of the width, as T5 1.0 does."""
    dropout: Annotated[Rate, TRAINING] = 0.0
    """Dropout probability on the embeddings and residual branches."""
    ffn_dropout: Annotated[Rate, TRAINING] = 0.0
    """Dropout probability inside the feed-forward network and after the final norm, as in T5."""
    attention_dropout: Annotated[Rate, TRAINING] = 0.0
    """Dropout probability on the attention weights. The `xla` and `triton` backends support it."""
    init: Annotated[Literal["normal", "fan_in"], TRAINING] = "normal"
    """Weight initialization: normal with standard deviation `init_std`, or scaled by fan-in as in T5."""
    init_std: Annotated[Positive, _USES_INIT_STD, TRAINING] = 0.02
    """Standard deviation of the initial weights."""
    init_positions: Annotated[Literal["normal", "sinusoidal"], _LEARNED, only("model.init_from", None), TRAINING] = (
        "normal"
    )
    """Initialization of a learned position table. With sinusoids, an encoder learns local attention much sooner."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute dtype, for mixed precision. Weights stay in float32. `auto`: bfloat16 on accelerators."""
    attention: Literal["auto", "xla", "splash", "triton", "cudnn", "cudnn-packed"] = "auto"
    """The [attention backend](accelerators.md#attention). `auto`: the fastest correct one, measured at startup."""
    grouped_matmul: Annotated[Literal["auto", "xla", "megablox", "triton"], _EXPERTS] = "auto"
    """The [kernel](scaling.md#grouped-matmul) for the experts' matmuls. `auto`: the fastest correct one."""
    scan: Annotated[Literal["auto"] | bool, must_be("auto, true or false")] = "auto"
    """Compile one layer and scan over the stack, instead of unrolling it. `auto`: whichever is faster."""
    remat: Annotated[Literal["auto", Remat], TRAINING] = "auto"
    """The [activation checkpointing](accelerators.md#remat-and-scan) policy. `auto`: the fastest that fits."""
    loss_chunk: Annotated[Literal["auto"] | Count, must_be("auto or a whole number above 0")] = "auto"
    """Positions per device in a chunk of the cross-entropy. `auto`: 1,024, or on a GPU up to 2 GiB of logits."""

    @classmethod
    def all_fields(cls) -> dict[str, FieldInfo]:
        return {name: field for config in _model_classes().values() for name, field in config.model_fields.items()}

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, given: Any) -> Any:
        """Also drop the keys of other stacks, which recipes and the configs of stored runs may have."""
        if not isinstance(given, dict):
            return given
        foreign = cls.all_fields().keys() - cls.model_fields.keys()
        return {key: value for key, value in _with_preset(given).items() if key not in foreign}

    @field_validator("preset")
    @classmethod
    def _check_preset(cls, preset: str) -> str:
        if preset not in all_presets():
            raise ValueError(f"unknown preset. {suggest(preset, all_presets())}")
        return preset

    @field_validator("stack")
    @classmethod
    def _check_stack(cls, stack: str) -> str:
        if stack not in _model_classes():
            raise ValueError(f"unknown stack. {suggest(stack, _model_classes())}")
        if _model_classes()[stack] is not cls:
            raise ValueError(f"needs {_model_classes()[stack].__name__}, not {cls.__name__}")
        return stack

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if not self.is_transformer:
            return self
        if self.head_width is None and self.width % self.heads:
            raise ValueError(
                f"model.heads={self.heads} does not divide model.width={self.width}. "
                "Change one, or set model.head_width"
            )
        if self.heads % self.num_kv_heads:
            raise ValueError(f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}")
        if self.positions == "rotary" and self.head_size % 2:
            raise ValueError(f"rotary positions need an even model.head_width, not {self.head_size}")
        if self.relative_max_distance <= self.relative_buckets // 2:
            raise ValueError("model.relative_max_distance must be over half of model.relative_buckets")
        return self

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.rope_scaling in ("llama3", "yarn") and self.rope_original_positions is None:
            raise ValueError(f"model.rope_scaling={self.rope_scaling} needs model.rope_original_positions")
        if self.rope_blend[0] >= self.rope_blend[1]:
            raise ValueError("model.rope_turns must be increasing, as in [1, 4]")
        if not self.first_norm and self.norm_position != "pre":
            raise ValueError("model.first_norm=false is for model.norm_position=pre. Set it to true")
        return self

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.experts is None:
            return self
        if self.experts_per_token > self.experts:
            raise ValueError(f"model.experts_per_token={self.experts_per_token} is over model.experts={self.experts}")
        if self.dense_layers >= min(self.layers, self.num_decoder_layers):
            raise ValueError(
                f"model.dense_layers={self.dense_layers} leaves a stack with no layer of experts. Lower it"
            )
        return self

    @model_validator(mode="after")
    def _check_xlnet(self) -> Self:
        if self.positions != "transformer-xl":
            return self
        if self.stack != "encoder" or self.num_kv_heads != self.heads or self.width % 2:
            raise ValueError("model.positions=transformer-xl needs an encoder of even width, with no kv_heads")
        if key := next((key for key in ("qk_norm", "attention_soft_cap") if getattr(self, key)), None):
            raise ValueError(f"model.positions=transformer-xl cannot be used with model.{key}. Leave that out")
        if self.attention not in ("auto", "xla"):
            raise ValueError(f"model.attention={self.attention} cannot run model.positions=transformer-xl. Use auto")
        return self

    def uses(self, key: str) -> bool:
        """Return whether this stack reads a key of the `model` section."""
        return key in (self.used_keys or type(self).model_fields)

    @property
    def num_decoder_layers(self) -> int:
        return (self.stack == "encoder-decoder" and self.decoder_layers) or self.layers

    @property
    def total_layers(self) -> int:
        return self.layers + self.num_decoder_layers if self.stack == "encoder-decoder" else self.layers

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
    def expert_size(self) -> int:
        return self.expert_width or self.ffn_size

    @property
    def active_ffn_size(self) -> int:
        """The intermediate size of all the feed-forward networks that one token uses in a layer."""
        return (self.experts_per_token + self.shared_experts) * self.expert_size if self.experts else self.ffn_size

    @property
    def uses_ffn_width(self) -> bool:
        return not (self.experts and self.expert_width) or self.dense_layers > 0

    @property
    def balance_weight(self) -> float:
        return {"softmax": 0.01, "sigmoid": 1e-4}[self.router] if self.balance_loss is None else self.balance_loss

    @property
    def embedding_size(self) -> int:
        return self.embedding_width or self.width

    @property
    def loss_chunk_size(self) -> int:
        return DEFAULT_LOSS_CHUNK if self.loss_chunk == "auto" else self.loss_chunk

    @property
    def attention_biases(self) -> str:
        return self.attention_bias or ("all" if self.bias else "none")

    @property
    def projects_embeddings(self) -> bool:
        return self.embedding_projection or self.embedding_size != self.width

    @property
    def task_head(self) -> str:
        """The kind of fine-tuning head, named for what follows its dense layer."""
        return {"modernbert": "normed", "electra": "gelu", "eurobert": "gelu", "distilbert": "relu"}.get(
            self.preset, "tanh"
        )

    @property
    def attention_scale(self) -> float:
        """The factor on the attention scores."""
        return (self.attention_scale_width or self.head_size) ** -0.5 if self.scale_attention else 1.0

    @property
    def rope_blend(self) -> tuple[float, float]:
        return self.rope_turns or (1.0, 32.0 if self.rope_scaling == "yarn" else 4.0)

    @property
    def has_dense_head(self) -> bool:
        """Whether the vocabulary head, or a fine-tuning head, has a dense layer with `head_activation`."""
        is_transformed = (self.stack == "encoder" and self.head_dense) or self.embedding_size != self.width
        return is_transformed or self.task_head == "normed"

    @property
    def uses_init_std(self) -> bool:
        return self.init == "normal" or self.positions == "transformer-xl"

    @property
    def uses_rope_theta(self) -> bool:
        return self.window_rope_theta is None or not all(self.is_windowed)

    @property
    def uses_window(self) -> bool:
        return self.window is None or any(self.is_windowed)

    @property
    def is_windowed(self) -> tuple[bool, ...]:
        """Whether each layer of the deeper stack uses the sliding window."""
        return self.windowed_layers(max(self.layers, self.num_decoder_layers))

    def windowed_layers(self, depth: int) -> tuple[bool, ...]:
        """Return whether each layer of a stack of `depth` layers uses the sliding window."""
        if self.window is not None and self.window_pattern is not None:
            return expand_pattern(self.window_pattern, "L", depth)
        return tuple(
            self.window is not None
            and layer >= self.global_first
            and not (self.global_every and layer % self.global_every == 0)
            for layer in range(depth)
        )

    def count_dense_layers(self, depth: int) -> int:
        """Count the layers before the first with experts. An objective's own stack of one layer has none."""
        return min(self.dense_layers, depth - 1) if self.experts else 0

    def rotary_layers(self, depth: int) -> tuple[bool, ...]:
        """Return whether each layer of a stack of `depth` layers uses RoPE."""
        return expand_pattern((self.rope_pattern or "R") if self.positions == "rotary" else "N", "R", depth)

    def vocab_size(self, tokens: int) -> int:
        """Return the size of the model's vocabulary, given the tokenizer's."""
        return max(tokens, self.min_vocab_size or 0)

    def architecture(self) -> dict[str, Any]:
        """Return the settings that a run inherits through `init_from`."""
        return self.model_dump(exclude=set(RUN_KEYS))


def expand_pattern(pattern: str, letter: str, depth: int) -> tuple[bool, ...]:
    """Repeat a pattern through a stack, and return whether each layer has that letter."""
    return tuple(pattern[layer % len(pattern)] == letter for layer in range(depth))


def select_model_class(settings: Mapping[str, Any]) -> type[ModelConfig]:
    """Return the class for the stack that a `model` section names, directly or through its preset."""
    return _model_classes().get(str(_with_preset(settings).get("stack")), ModelConfig)


def all_presets() -> dict[str, dict[str, Any]]:
    """Return the presets of the Transformer and of every plug-in."""
    return {name: preset for config in _model_classes().values() for name, preset in config.presets.items()}


def _with_preset(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {**all_presets().get(str(settings.get("preset", "llama")), {}), **settings}


@functools.cache
def _model_classes() -> dict[str, type[ModelConfig]]:
    classes = dict.fromkeys(("encoder", "decoder", "encoder-decoder"), ModelConfig)
    return classes | {stack: pkgutil.resolve_name(plugin.config) for stack, plugin in plugins.STACKS.items()}
