# Benchmark shape: a T5 of width 512 and 6 + 6 layers, 4 rows of 512 inputs and 114 targets
extends: bench-causal
objective: {name: span}
model: {preset: t5, ffn_width: 2048}
