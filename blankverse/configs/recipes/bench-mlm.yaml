# Benchmark shape: a BERT of width 512 and 6 layers, 4 rows of 512 tokens
extends: bench-causal
objective: {name: mlm}
model: {preset: bert, ffn_width: 2048}
