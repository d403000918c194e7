# N-gram masking and sentence order on ALBERT-base's 12M shape, with LAMB and no dropout
objective: {name: sop, masking: ngram, copies: 40}
model: {preset: albert, width: 768, layers: 12, heads: 12}
data: {vocab_size: 30000, seq_len: 512}
train: {steps: 125000, batch_size: 4096, spike_guard: true}
optimizer:
  name: lamb
  learning_rate: 1.76e-3
  warmup: 3125
  schedule: linear
  final_ratio: 0
  weight_decay: 0.01
  beta2: 0.999
  epsilon: 1.0e-6
log: {every: 100}
