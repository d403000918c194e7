# CBOW word vectors from 13M words, or for objective.epochs if that is set
objective: {name: cbow}
data: {built_in_corpus: true, kind: words-and-marks, lowercase: true, min_count: 5, vocab_size: 1000000, seq_len: 1000}
train: {steps: 400, batch_size: 32}
checkpoint: {every: 200}
eval: {every: 100}
