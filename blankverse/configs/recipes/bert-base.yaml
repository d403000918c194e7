# Masked LM on BERT-base's 110M shape, with dynamic masks and no sentence task
objective: {name: mlm}
model: {preset: bert, width: 768, layers: 12, heads: 12, dropout: 0.1}
data: {vocab_size: 30522, seq_len: 512}
train: {steps: 1000000, batch_size: 256, spike_guard: true}
optimizer:
  {learning_rate: 1.0e-4, warmup: 10000, schedule: linear, final_ratio: 0, weight_decay: 0.01, beta2: 0.999, epsilon: 1.0e-6}
log: {every: 100}
