"""The settings of the one block."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from blankverse.configs.presets import PRESETS
from blankverse.configs.settings import Count, CountOrZero, Positive, Rate, Settings, expecting
from blankverse.errors import suggest

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
Remat = Literal["none", "products", "attention", "full"]

DEFAULT_LOSS_CHUNK = 1024

RUN_KEYS = frozenset(
    {"init_from", "dropout", "ffn_dropout", "attention_dropout", "dtype", "attention", "scan", "remat", "loss_chunk"}
)
"""How a run trains a model. The other keys are its architecture, which `init_from` brings."""

LSTM_KEYS = ("filters", "word_bytes")
_ANY_STACKS = (
    "preset",
    "stack",
    "width",
    "embedding_width",
    "min_vocab_size",
    "max_positions",
    "bias",
    "init",
    "init_std",
)
KEYS_OF_STACK = {"window": (*_ANY_STACKS, "window"), "lstm": (*_ANY_STACKS, "layers", "ffn_width", *LSTM_KEYS)}
"""All the architecture that a network has, if it is no Transformer."""


class ModelConfig(Settings):
    init_from: Annotated[str, Field(min_length=1)] | None = None
    """A hub name, a Hugging Face folder or a run to start from. It brings the architecture and the tokenizer."""
    preset: str = "llama"
    """The family whose settings fill the keys left out."""
    stack: Literal["encoder", "decoder", "encoder-decoder", "window", "lstm"] = "decoder"
    """Bidirectional, causal, or one of each joined by cross-attention; or a [baseline's](baselines.md) network."""
    width: Count = 768
    """Width of the residual stream."""
    layers: Count = 12
    """Blocks in the stack; for an encoder-decoder, in the encoder."""
    decoder_layers: Count | None = None
    """Blocks in an encoder-decoder's decoder. Unset: `layers`."""
    shared_layers: bool = False
    """All blocks of a stack use the same parameters, as in ALBERT."""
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
    embedding_projection: bool = False
    """Project the embeddings even if they have the model's width."""
    min_vocab_size: Count | None = None
    """The model predicts at least this many classes, however few tokens the tokenizer has."""
    norm: Literal["layer", "rms"] = "rms"
    """LayerNorm or RMSNorm."""
    norm_position: Literal["pre", "post"] = "pre"
    """Normalise each branch's input (and the stack's output), or each residual sum."""
    norm_epsilon: Positive = 1e-6
    """Added to the variance."""
    first_norm: bool = True
    """In a pre-norm stack, normalise the first block's attention input too. ModernBERT does not."""
    qk_norm: bool = False
    """Normalise each head's queries and keys, before RoPE."""
    activation: Activation = "silu"
    """`gelu` is the exact form."""
    head_activation: Activation | None = None
    """The activation inside the vocabulary head. Unset: `activation`."""
    head_dense: bool = True
    """An encoder's vocabulary head begins with a dense layer and a norm. XLNet's does not."""
    gated: bool = False
    """Multiply the activation by a second projection (SwiGLU, GeGLU)."""
    bias: bool = False
    """Biases in projections and LayerNorms."""
    attention_bias: Literal["none", "qkv", "all"] | None = None
    """Biases in attention: `none`, `qkv` for all but the output projection, or `all`. Unset: as `bias`."""
    positions: Literal["learned", "rotary", "relative", "transformer-xl"] = "rotary"
    """A learned table, RoPE, T5's bucketed bias, or XLNet's attention to distances and segments."""
    max_positions: Count | None = None
    """Rows of the learned table, and the context length that an export states. Unset: `data.seq_len`."""
    position_offset: CountOrZero = 0
    """Unused rows before the learned table's first position, which RoBERTa's checkpoints have."""
    position_skips_pad_id: bool = False
    """As in RoBERTa, a token whose id is `position_offset - 1` takes that row of the table, and is not counted."""
    rope_theta: Positive = 10_000.0
    """Base of the rotary frequencies."""
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    """Stretch RoPE to a longer context: all frequencies, or the low ones alone by Llama 3's or YaRN's rule."""
    rope_factor: Annotated[float, Field(ge=1)] = 1.0
    """What the stretched frequencies are divided by."""
    rope_original_positions: Count | None = None
    """For `llama3` and `yarn`: the context length before stretching."""
    rope_turns: tuple[Positive, Positive] | None = None
    """Waves that turn less often in that context are stretched, more often kept. Unset: [1, 4], or [1, 32] for YaRN."""
    relative_buckets: Annotated[Count, Field(ge=4)] = 32
    """Buckets of the relative bias."""
    relative_max_distance: Count = 128
    """The distance from which all keys share the last bucket."""
    window: Count | None = None
    """Self-attention reaches keys at most this far from the query. Unset: no limit."""
    global_every: Count | None = None
    """Blocks 0, n, 2n and so on ignore the window."""
    global_first: CountOrZero = 0
    """This many blocks at the start ignore the window."""
    window_rope_theta: Positive | None = None
    """Base of the rotary frequencies in blocks that keep to the window. Unset: `rope_theta`."""
    scale_attention: bool = True
    """Divide attention scores by the root of the head width."""
    scale_by_layer: bool = False
    """Also divide them by the block's number, counted from 1."""
    embedding_norm: bool = False
    """Normalise the summed embeddings."""
    segment_types: CountOrZero = 0
    """Rows of BERT's sentence A/B table."""
    tied_head: bool = False
    """Use the token embeddings as the output projection."""
    scale_output: bool = False
    """Divide the final states by the root of the width, as T5 1.0 does."""
    filters: Annotated[tuple[Count, ...], Field(min_length=1)] = (32, 32, 64, 128, 256, 512, 1024)
    """For `lstm`: how many filters read one byte of a word at a time, how many two, and so on."""
    word_bytes: Count = 48
    """For `lstm`: the most bytes of a word that are read."""
    dropout: Rate = 0.0
    """Dropout on embeddings and residual branches."""
    ffn_dropout: Rate = 0.0
    """Dropout inside the feed-forward and after the final norm, where T5 has it."""
    attention_dropout: Rate = 0.0
    """Dropout on attention weights. The `xla` and `triton` back ends have it."""
    init: Literal["normal", "fan_in"] = "normal"
    """Draw weights with deviation `init_std`, or scaled by fan-in as T5 does."""
    init_std: Positive = 0.02
    """See `init`."""
    init_positions: Literal["normal", "sinusoidal"] = "normal"
    """How a learned position table starts. From sinusoids, an encoder finds its neighbours far sooner."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of computation; weights stay in float32. `auto`: bfloat16 on accelerators."""
    attention: Literal["auto", "xla", "splash", "triton", "cudnn", "cudnn-packed"] = "auto"
    """The [attention back end](accelerators.md#attention). `auto`: the fastest correct one, measured at start-up."""
    scan: Annotated[Literal["auto"] | bool, expecting("auto, true or false")] = "auto"
    """Compile one block and loop over it, instead of unrolling the stack. `auto`: whichever is faster."""
    remat: Literal["auto", Remat] = "auto"
    """[What a block recomputes](accelerators.md#remat-and-scan) in the backward pass. `auto`: the fastest that fits."""
    loss_chunk: Annotated[Literal["auto"] | Count, expecting("auto or a whole number above 0")] = "auto"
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
    def _each_key_is_its_stacks(self) -> Self:
        every_key = {*self.architecture(), "ffn_dropout", "attention_dropout"}
        foreign = LSTM_KEYS if self.is_transformer else every_key - set(KEYS_OF_STACK[self.stack])
        if changed := [key for key in foreign if getattr(self, key) != type(self).model_fields[key].default]:
            raise ValueError(f"model.stack={self.stack} has no use for model.{min(changed)}. Leave it out")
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
        if self.decoder_layers is not None and self.stack != "encoder-decoder":
            raise ValueError("model.decoder_layers is for an encoder-decoder. Set model.layers")
        return self

    @model_validator(mode="after")
    def _options_have_what_they_need(self) -> Self:
        if self.rope_scaling in ("llama3", "yarn") and self.rope_original_positions is None:
            raise ValueError(f"model.rope_scaling={self.rope_scaling} needs model.rope_original_positions")
        if self.rope_scaling == "none" and self.rope_factor != 1:
            raise ValueError("model.rope_factor does nothing without model.rope_scaling. Set that too")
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
        return self.stack not in KEYS_OF_STACK

    @property
    def num_decoder_layers(self) -> int:
        return self.decoder_layers or self.layers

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
