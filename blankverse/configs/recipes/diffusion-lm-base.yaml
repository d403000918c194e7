# Gaussian diffusion of word vectors on BERT-base's shape, as for Diffusion-LM's ROCStories model
objective: {name: diffusion-lm, vector_width: 128}
model: {preset: bert, width: 768, layers: 12, heads: 12, dropout: 0.1}
data: {vocab_size: 11000, seq_len: 64}
train: {steps: 800000, batch_size: 64, spike_guard: true}
optimizer: {learning_rate: 1.0e-4, warmup: 0, schedule: linear, final_ratio: 0, weight_decay: 0, beta2: 0.999}
log: {every: 100}
