# Masked LM on full sentences, on RoBERTa-large's 355M shape, with the paper's batch of 8,192 rows
objective: {name: mlm, format: full-sentences}
model: {preset: roberta, width: 1024, layers: 24, heads: 16, dropout: 0.1}
data: {vocab_size: 50265, seq_len: 512}
train: {steps: 500000, batch_size: 8192, spike_guard: true}
optimizer:
  {learning_rate: 4.0e-4, warmup: 30000, schedule: linear, final_ratio: 0, weight_decay: 0.01, beta2: 0.98, epsilon: 1.0e-6, clip_norm: null}
log: {every: 100}
