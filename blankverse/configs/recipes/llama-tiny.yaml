# Causal LM on a small Llama with grouped-query attention; about two minutes on two cores
extends: gpt-tiny
model: {preset: llama, kv_heads: 2, ffn_width: 384}
