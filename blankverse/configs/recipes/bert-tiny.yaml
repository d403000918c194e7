# Masked LM on a small BERT; about two minutes on two cores
objective: {name: mlm}
model: {preset: bert, width: 128, layers: 2, heads: 4, scan: false}
data: {vocab_size: 4096, seq_len: 64}
train: {steps: 2000, batch_size: 32}
optimizer: {learning_rate: 2.0e-3, warmup: 0.1, schedule: wsd, cooldown: 0.2, weight_decay: 0.01}
checkpoint: {every: 100}
log: {every: 10}
eval: {every: 200}
