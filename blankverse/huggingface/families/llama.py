"""Llama."""

from blankverse.configs.schema import ModelConfig
from blankverse.huggingface.families.family import ACTIVATION_NAMES, Family
from blankverse.huggingface.table import Rule, by_token, linear, norm, under

_PROJECTIONS = {
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "ffn.gate": "mlp.gate_proj",
    "ffn.up": "mlp.up_proj",
    "ffn.down": "mlp.down_proj",
}


def _table(model: ModelConfig) -> list[Rule]:
    layer = [
        *norm("attention_norm", "input_layernorm", bias=False),
        *norm("ffn_norm", "post_attention_layernorm", bias=False),
        *(rule for ours, theirs in _PROJECTIONS.items() for rule in linear(ours, theirs, bias=model.bias)),
    ]
    return [
        *by_token("backbone.embeddings.tokens", "model.embed_tokens.weight"),
        *under("backbone.decoder.layers", "model.layers.{layer}", layer),
        *norm("backbone.decoder.final_norm", "model.norm", bias=False),
        *([] if model.tied_head else by_token("head.table", "lm_head.weight")),
    ]


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    auto_class="AutoModelForCausalLM",
    task="causal-lm",
    requires=lambda model: {
        "width": model.width - model.width % model.heads,  # transformers 5 insists, whatever `head_dim` is.
        "embedding_width": model.width,
        "norm": "rms",
        "norm_position": "pre",
        "gated": True,
        "positions": "rotary",
        "scale_attention": True,
        "embedding_norm": False,
        "segment_types": 0,
        "scale_output": False,
    },
    settings=lambda model: {
        "hidden_size": model.width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.num_kv_heads,
        "head_dim": model.head_size,
        "intermediate_size": model.ffn_size,
        "hidden_act": ACTIVATION_NAMES[model.activation],
        "max_position_embeddings": model.max_positions,
        "rms_norm_eps": model.norm_epsilon,
        "rope_theta": model.rope_theta,  # transformers 4 ignores `rope_parameters`; 5 reads this form too.
        "attention_bias": model.bias,
        "mlp_bias": model.bias,
        "attention_dropout": model.attention_dropout,
        "initializer_range": model.init_std,
    },
    table=_table,
)
