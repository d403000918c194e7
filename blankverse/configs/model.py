"""The settings of the one block."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from blankverse.configs.effects import TRAINING, Needs, Remembered, only, unless
from blankverse.configs.presets import PRESETS
from blankverse.configs.settings import Count, CountOrZero, Positive, Rate, Settings, must_be
from blankverse.errors import suggest

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
Remat = Literal["none", "products", "attention", "full"]

DEFAULT_LOSS_CHUNK = 1024

RUN_KEYS = frozenset(
    {"init_from", "dropout", "ffn_dropout", "attention_dropout", "dtype", "attention", "scan", "remat", "loss_chunk"}
)
"""How a run trains a model. The other keys are its architecture, which `init_from` brings."""

CONTEXT_KEYS = frozenset(
    {"rope_theta", "rope_scaling", "rope_factor", "rope_original_positions", "rope_turns"}
    | {"window", "global_every", "global_first", "window_rope_theta"}
)
"""These change how far a model attends, and no parameter's shape."""

_TRANSFORMER = unless("model.stack", "window", "lstm")
_LAYERED, _LSTM = unless("model.stack", "window"), only("model.stack", "lstm")
_LEARNED, _ROTARY, _RELATIVE = (only("model.positions", kind) for kind in ("learned", "rotary", "relative"))
_BLENDED, _WINDOWED = only("model.rope_scaling", "llama3", "yarn"), unless("model.window", None)
_OFFSET = unless("model.position_offset", 0)
_DENSE_HEAD = Needs("model.stack", lambda config: config.model.has_dense_head)
_SAME_WIDTH = Needs("model.embedding_width", lambda config: config.model.embedding_size == config.model.width)
_NORMAL_DRAWS = Needs("model.init", lambda config: config.model.reads_init_std)
_USED_THETA = Needs("model.window_rope_theta", lambda config: config.model.reads_rope_theta)
_USED_WINDOW = Needs("model.global_first", lambda config: config.model.reads_window)


class ModelConfig(Settings):
    init_from: Annotated[Annotated[str, Field(min_length=1)] | None, TRAINING] = None
    """A hub name, a Hugging Face folder or a run to start from. It brings the architecture and the tokenizer."""
    preset: str = "llama"
    """The family whose settings fill the keys left out."""
    stack: Literal["encoder", "decoder", "encoder-decoder", "window", "lstm"] = "decoder"
    """Bidirectional, causal, or one of each joined by cross-attention; or a [baseline's](baselines.md) network."""
    width: Count = 768
    """Width of the residual stream."""
    layers: Annotated[Count, _LAYERED] = 12
    """Blocks in the stack; for an encoder-decoder, in the encoder."""
    decoder_layers: Annotated[Count | None, only("model.stack", "encoder-decoder")] = None
    """Blocks in an encoder-decoder's decoder. Unset: `layers`."""
    shared_layers: Annotated[bool, _TRANSFORMER] = False
    """All blocks of a stack use the same parameters, as in ALBERT."""
    heads: Annotated[Count, _TRANSFORMER] = 12
    """Query heads."""
    kv_heads: Annotated[Count | None, _TRANSFORMER] = None
    """Key and value heads, each shared by a group of query heads. Unset: `heads`."""
    head_width: Annotated[Count | None, _TRANSFORMER] = None
    """Width of one head. Unset: `width / heads`."""
    ffn_width: Annotated[Count | None, _LAYERED] = None
    """Inner width of the feed-forward. Unset: `4 * width`."""
    embedding_width: Count | None = None
    """Width of the embeddings, which are projected if it is not `width`. Unset: `width`."""
    embedding_projection: Annotated[bool, _TRANSFORMER, _SAME_WIDTH] = False
    """Project the embeddings even if they have the model's width."""
    min_vocab_size: Count | None = None
    """The model predicts at least this many classes, however few tokens the tokenizer has."""
    norm: Annotated[Literal["layer", "rms"], _TRANSFORMER] = "rms"
    """LayerNorm or RMSNorm."""
    norm_position: Annotated[Literal["pre", "post"], _TRANSFORMER] = "pre"
    """Normalise each branch's input (and the stack's output), or each residual sum."""
    norm_epsilon: Annotated[Positive, _TRANSFORMER] = 1e-6
    """Added to the variance."""
    first_norm: Annotated[bool, _TRANSFORMER] = True
    """In a pre-norm stack, normalise the first block's attention input too. ModernBERT does not."""
    qk_norm: Annotated[bool, _TRANSFORMER] = False
    """Normalise each head's queries and keys, before RoPE."""
    activation: Annotated[Activation, _TRANSFORMER] = "silu"
    """`gelu` is the exact form."""
    head_activation: Annotated[Activation | None, _TRANSFORMER, _DENSE_HEAD] = None
    """The activation inside the vocabulary head. Unset: `activation`."""
    head_dense: Annotated[bool, only("model.stack", "encoder"), _SAME_WIDTH] = True
    """An encoder's vocabulary head begins with a dense layer and a norm. XLNet's does not."""
    gated: Annotated[bool, _TRANSFORMER] = False
    """Multiply the activation by a second projection (SwiGLU, GeGLU)."""
    bias: bool = False
    """Biases in projections and LayerNorms."""
    attention_bias: Annotated[Literal["none", "qkv", "all"] | None, _TRANSFORMER] = None
    """Biases in attention: `none`, `qkv` for all but the output projection, or `all`. Unset: as `bias`."""
    positions: Annotated[Literal["learned", "rotary", "relative", "transformer-xl"], _TRANSFORMER] = "rotary"
    """A learned table, RoPE, T5's bucketed bias, or XLNet's attention to distances and segments."""
    max_positions: Annotated[Count | None, _TRANSFORMER] = None
    """Rows of the learned table, and the context length that an export states. Unset: `data.seq_len`."""
    position_offset: Annotated[CountOrZero, _TRANSFORMER, _LEARNED] = 0
    """Unused rows before the learned table's first position, which RoBERTa's checkpoints have."""
    position_skips_pad_id: Annotated[bool, _TRANSFORMER, _LEARNED, _OFFSET, Remembered()] = False
    """As in RoBERTa, a token whose id is `position_offset - 1` takes that row of the table, and is not counted."""
    rope_theta: Annotated[Positive, _TRANSFORMER, _ROTARY, _USED_THETA] = 10_000.0
    """Base of the rotary frequencies."""
    rope_scaling: Annotated[
        Literal["none", "linear", "llama3", "yarn"], _TRANSFORMER, _ROTARY, unless("model.rope_factor", 1)
    ] = "none"
    """Stretch RoPE to a longer context: all frequencies, or the low ones alone by Llama 3's or YaRN's rule."""
    rope_factor: Annotated[float, Field(ge=1), _TRANSFORMER, _ROTARY, unless("model.rope_scaling", "none")] = 1.0
    """What the stretched frequencies are divided by."""
    rope_original_positions: Annotated[Count | None, _TRANSFORMER, _ROTARY, _BLENDED] = None
    """For `llama3` and `yarn`: the context length before stretching."""
    rope_turns: Annotated[tuple[Positive, Positive] | None, _TRANSFORMER, _ROTARY, _BLENDED] = None
    """Waves that turn less often in that context are stretched, more often kept. Unset: [1, 4], or [1, 32] for YaRN."""
    relative_buckets: Annotated[Count, Field(ge=4), _TRANSFORMER, _RELATIVE] = 32
    """Buckets of the relative bias."""
    relative_max_distance: Annotated[Count, _TRANSFORMER, _RELATIVE] = 128
    """The distance from which all keys share the last bucket."""
    window: Annotated[Count | None, unless("model.stack", "lstm"), _USED_WINDOW] = None
    """Self-attention reaches keys at most this far from the query. Unset: no limit."""
    global_every: Annotated[Count | None, _TRANSFORMER, _WINDOWED] = None
    """Blocks 0, n, 2n and so on ignore the window."""
    global_first: Annotated[CountOrZero, _TRANSFORMER, _WINDOWED] = 0
    """This many blocks at the start ignore the window."""
    window_rope_theta: Annotated[Positive | None, _TRANSFORMER, _ROTARY, _WINDOWED] = None
    """Base of the rotary frequencies in blocks that keep to the window. Unset: `rope_theta`."""
    scale_attention: Annotated[bool, _TRANSFORMER] = True
    """Divide attention scores by the root of the head width."""
    scale_by_layer: Annotated[bool, _TRANSFORMER] = False
    """Also divide them by the block's number, counted from 1."""
    embedding_norm: Annotated[bool, _TRANSFORMER] = False
    """Normalise the summed embeddings."""
    segment_types: Annotated[CountOrZero, _TRANSFORMER] = 0
    """Rows of BERT's sentence A/B table."""
    tied_head: Annotated[bool, _TRANSFORMER] = False
    """Use the token embeddings as the output projection."""
    scale_output: Annotated[bool, _TRANSFORMER] = False
    """Divide the final states by the root of the width, as T5 1.0 does."""
    filters: Annotated[tuple[Count, ...], Field(min_length=1), _LSTM] = (32, 32, 64, 128, 256, 512, 1024)
    """For `lstm`: how many filters read one byte of a word at a time, how many two, and so on."""
    word_bytes: Annotated[Count, _LSTM] = 48
    """For `lstm`: the most bytes of a word that are read."""
    dropout: Annotated[Rate, TRAINING] = 0.0
    """Dropout on embeddings and residual branches."""
    ffn_dropout: Annotated[Rate, _TRANSFORMER, TRAINING] = 0.0
    """Dropout inside the feed-forward and after the final norm, where T5 has it."""
    attention_dropout: Annotated[Rate, _TRANSFORMER, TRAINING] = 0.0
    """Dropout on attention weights. The `xla` and `triton` back ends have it."""
    init: Annotated[Literal["normal", "fan_in"], TRAINING] = "normal"
    """Draw weights with deviation `init_std`, or scaled by fan-in as T5 does."""
    init_std: Annotated[Positive, _NORMAL_DRAWS, TRAINING] = 0.02
    """See `init`."""
    init_positions: Annotated[
        Literal["normal", "sinusoidal"], _TRANSFORMER, _LEARNED, only("model.init_from", None), TRAINING
    ] = "normal"
    """How a learned position table starts. From sinusoids, an encoder finds its neighbours far sooner."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of computation; weights stay in float32. `auto`: bfloat16 on accelerators."""
    attention: Annotated[Literal["auto", "xla", "splash", "triton", "cudnn", "cudnn-packed"], _TRANSFORMER] = "auto"
    """The [attention back end](accelerators.md#attention). `auto`: the fastest correct one, measured at start-up."""
    scan: Annotated[Literal["auto"] | bool, must_be("auto, true or false"), _TRANSFORMER] = "auto"
    """Compile one block and loop over it, instead of unrolling the stack. `auto`: whichever is faster."""
    remat: Annotated[Literal["auto", Remat], _LAYERED, TRAINING] = "auto"
    """[What a block recomputes](accelerators.md#remat-and-scan) in the backward pass. `auto`: the fastest that fits."""
    loss_chunk: Annotated[Literal["auto"] | Count, must_be("auto or a whole number above 0")] = "auto"
    """Positions on each device whose logits exist at one time. `auto`: 1,024, or on a GPU up to 2 GiB of logits."""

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
    def _baselines_have_what_they_need(self) -> Self:
        if self.stack == "window" and self.window is None:
            raise ValueError("model.stack=window needs model.window, the number of words that it sees")
        if self.stack == "lstm" and (self.width % 2 or len(self.filters) > self.word_bytes):
            raise ValueError("an lstm needs an even model.width, and no more model.filters than model.word_bytes")
        return self

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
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
    def _options_have_what_they_need(self) -> Self:
        if self.rope_scaling in ("llama3", "yarn") and self.rope_original_positions is None:
            raise ValueError(f"model.rope_scaling={self.rope_scaling} needs model.rope_original_positions")
        if self.rope_blend[0] >= self.rope_blend[1]:
            raise ValueError("model.rope_turns must rise, as in [1, 4]")
        if not self.first_norm and self.norm_position == "post":
            raise ValueError("model.first_norm=false is for model.norm_position=pre. Set it to true")
        return self

    @model_validator(mode="after")
    def _xlnets_attention_can_run(self) -> Self:
        if self.positions != "transformer-xl":
            return self
        if self.stack != "encoder" or self.num_kv_heads != self.heads or self.width % 2 or self.qk_norm:
            raise ValueError(
                "model.positions=transformer-xl needs an encoder of even width, with no kv_heads and no qk_norm"
            )
        if self.attention not in ("auto", "xla"):
            raise ValueError(f"model.attention={self.attention} cannot run model.positions=transformer-xl. Use auto")
        return self

    @property
    def is_transformer(self) -> bool:
        return self.stack not in ("window", "lstm")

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
        """What follows the dense layer of a head for fine-tuning."""
        return {"modernbert": "normed", "electra": "gelu", "eurobert": "gelu"}.get(self.preset, "tanh")

    @property
    def rope_blend(self) -> tuple[float, float]:
        return self.rope_turns or (1.0, 32.0 if self.rope_scaling == "yarn" else 4.0)

    @property
    def has_dense_head(self) -> bool:
        """Whether the vocabulary head, or a fine-tuning head, has a dense layer with `head_activation`."""
        is_transformed = (self.stack == "encoder" and self.head_dense) or self.embedding_size != self.width
        return is_transformed or self.task_head == "normed"

    @property
    def reads_init_std(self) -> bool:
        return self.init == "normal" or self.positions == "transformer-xl" or self.stack == "window"

    @property
    def reads_rope_theta(self) -> bool:
        return self.window_rope_theta is None or not all(self.window_pattern)

    @property
    def reads_window(self) -> bool:
        return self.stack == "window" or self.window is None or any(self.window_pattern)

    @property
    def window_pattern(self) -> tuple[bool, ...]:
        """Whether each layer of the deeper stack keeps to the window."""
        return self.windowed_layers(max(self.layers, self.num_decoder_layers))

    def windowed_layers(self, depth: int) -> tuple[bool, ...]:
        """Whether each layer of a stack keeps to the window."""
        return tuple(
            self.window is not None
            and layer >= self.global_first
            and not (self.global_every and layer % self.global_every == 0)
            for layer in range(depth)
        )

    def vocab_size(self, tokens: int) -> int:
        """The classes that the model predicts, given a tokenizer's length."""
        return max(tokens, self.min_vocab_size or 0)

    def architecture(self) -> dict[str, Any]:
        return self.model_dump(exclude=set(RUN_KEYS))
