# Causal LM on Llama 3.1 70B's shape, with 1,024 rows of 8,192 per step
extends: llama3-8b
model: {width: 8192, layers: 80, heads: 64, ffn_width: 28672}
train: {batch_size: 1024}
optimizer: {learning_rate: 1.5e-4}
