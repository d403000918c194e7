# CBOW word vectors with word2vec's defaults; under a minute on two cores
objective: {name: cbow}
data: {kind: words-and-marks, lowercase: true, min_count: 5, vocab_size: 1000000, seq_len: 1000}
train: {steps: 400, batch_size: 32}
checkpoint: {every: 200}
eval: {every: 100}
