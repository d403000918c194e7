# Bengio's neural language model, on four words of context; about two minutes on two cores
objective: {name: nplm}
model: {preset: nplm}
data: {built_in_corpus: true, kind: words-and-marks, vocab_size: 4096, seq_len: 128, split: line}
train: {steps: 1500, batch_size: 16}
optimizer: {learning_rate: 6.0e-3, warmup: 0.02}
checkpoint: {every: 500}
eval: {every: 500}
