# ELMo: two small LSTMs per direction over a convolution of each word's bytes; about two minutes on two cores
objective: {name: elmo}
model: {preset: elmo, width: 128, ffn_width: 256, filters: [16, 32, 48, 32], word_bytes: 14}
data: {built_in_corpus: true, kind: words-or-bytes, vocab_size: 4096, seq_len: 64, split: line}
train: {steps: 500, batch_size: 16}
optimizer: {learning_rate: 4.0e-3, warmup: 0.05}
checkpoint: {every: 100}
eval: {every: 250}
