# Masked LM on a small BERT; about two minutes on two cores
objective: {name: mlm}
# An encoder predicts from word frequencies alone until it learns to attend to nearby tokens. Short rows, larger
# initial weights and sinusoidal positions shorten that from thousands of steps down to hundreds.
model: {preset: bert, width: 128, layers: 2, heads: 4, init_std: 0.06, init_positions: sinusoidal}
data: {built_in_corpus: true, vocab_size: 4096, seq_len: 32}
train: {steps: 1000, batch_size: 64}
optimizer: {learning_rate: 2.0e-3, warmup: 0.07, schedule: wsd, cooldown: 0.2, weight_decay: 0.01}
checkpoint: {every: 100}
log: {every: 10}
eval: {every: 200}
