# Span corruption on a small T5; about two minutes on two cores
objective: {name: span}
model: {preset: t5, width: 128, layers: 2, heads: 4}
data: {built_in_corpus: true, vocab_size: 4096, seq_len: 64}
train: {steps: 600, batch_size: 32}
optimizer: {name: adafactor, learning_rate: 0.03, warmup: 0.05, weight_decay: 0}
checkpoint: {every: 100}
log: {every: 10}
eval: {every: 200}
