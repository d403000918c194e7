# ELMo at its published size: two layers of 4,096 cells per direction, and a sampled softmax, for ten epochs of a billion words
objective: {name: elmo, samples: 8192}
model: {preset: elmo, dropout: 0.1}
data: {kind: words-or-bytes, vocab_size: 793471, min_count: 3, seq_len: 128, split: line}
train: {steps: 500000, batch_size: 128}
optimizer: {learning_rate: 1.0e-3, warmup: 2000, weight_decay: 0, clip_norm: 10}
log: {every: 100}
