# Causal LM on a small Llama with grouped key heads; about two minutes on two cores
extends: gpt-tiny
model: {preset: llama, kv_heads: 2, ffn_width: 384}
