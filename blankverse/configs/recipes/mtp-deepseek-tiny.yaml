# Multi-token prediction of two tokens with DeepSeek-V3's sequential module, on a small Llama; about two minutes on two cores
extends: llama-tiny
objective: {name: mtp, heads: sequential, depth: 1, weight: 0.3, final_weight: 0.1, weight_until: 0.675}
data: {vocab_size: 2048}
train: {steps: 520}
