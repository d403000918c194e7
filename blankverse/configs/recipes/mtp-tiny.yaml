# Multi-token prediction of four tokens with Meta's parallel heads, on a small Llama; about two minutes on two cores
extends: llama-tiny
objective: {name: mtp, heads: parallel, depth: 3}
data: {vocab_size: 2048}
train: {steps: 560, batch_size: 8}
