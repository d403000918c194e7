"""GPT-2."""

from blankverse.huggingface.families.family import ACTIVATION_NAMES, Family, plain_heads
from blankverse.huggingface.table import by_token, linear, norm, same, under

_LAYER = [
    *norm("attention_norm", "ln_1", bias=True),
    *linear(["attention.query", "attention.key", "attention.value"], "attn.c_attn", bias=True, transposed=False),
    *linear("attention.output", "attn.c_proj", bias=True, transposed=False),
    *norm("ffn_norm", "ln_2", bias=True),
    *linear("ffn.up", "mlp.c_fc", bias=True, transposed=False),
    *linear("ffn.down", "mlp.c_proj", bias=True, transposed=False),
]

GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    auto_class="AutoModelForCausalLM",
    task="causal-lm",
    requires=lambda model: {
        **plain_heads(model),
        "embedding_width": model.width,
        "norm": "layer",
        "norm_position": "pre",
        "gated": False,
        "bias": True,
        "positions": "learned",
        "embedding_norm": False,
        "segment_types": 0,
        "scale_output": False,
    },
    settings=lambda model: {
        "n_embd": model.width,
        "n_layer": model.layers,
        "n_head": model.heads,
        "n_inner": model.ffn_size,
        "n_positions": model.max_positions,
        "activation_function": ACTIVATION_NAMES[model.activation],
        "layer_norm_epsilon": model.norm_epsilon,
        "scale_attn_weights": model.scale_attention,
        "embd_pdrop": model.dropout,
        "resid_pdrop": model.dropout,
        "attn_pdrop": model.attention_dropout,
        "initializer_range": model.init_std,
    },
    table=lambda model: [
        *by_token("backbone.embeddings.tokens", "transformer.wte.weight"),
        *same("backbone.embeddings.positions", "transformer.wpe.weight"),
        *under("backbone.decoder.layers", "transformer.h.{layer}", _LAYER),
        *norm("backbone.decoder.final_norm", "transformer.ln_f", bias=True),
        *([] if model.tied_head else by_token("head.table", "lm_head.weight")),
    ],
)
