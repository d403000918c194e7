# Permutation LM on XLNet-large's 360M shape, with no memory of earlier rows
objective: {name: plm}
model:
  {preset: xlnet, width: 1024, layers: 24, heads: 16, dropout: 0.1, ffn_dropout: 0.1, attention_dropout: 0.1}
data: {vocab_size: 32000, seq_len: 512}
train: {steps: 500000, batch_size: 8192, spike_guard: true}
optimizer:
  {learning_rate: 4.0e-4, warmup: 40000, schedule: linear, final_ratio: 0, weight_decay: 0.01, beta2: 0.999, epsilon: 1.0e-6}
log: {every: 100}
