# Causal LM on llama-tiny with 8 experts, of which a token uses 2 for the same FLOPs; about two minutes on two cores
extends: llama-tiny
model: {experts: 8, experts_per_token: 2, expert_width: 192}
