# Causal LM on a small GPT-2; about two minutes on two cores
objective: {name: causal}
model: {preset: gpt2, width: 128, layers: 2, heads: 4}
data: {built_in_corpus: true, vocab_size: 4096, seq_len: 128}
train: {steps: 800, batch_size: 16}
optimizer: {learning_rate: 3.0e-3, warmup: 0.05}
checkpoint: {every: 100}
log: {every: 10}
eval: {every: 200}
