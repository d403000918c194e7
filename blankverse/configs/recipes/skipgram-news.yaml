# The second word2vec paper's skip-gram: 300 wide, 15 negative samples, subsampling at 1e-5, one epoch of a billion words
objective: {name: skipgram, width: 300, window: 5, negatives: 15, subsample: 1.0e-5}
data: {kind: words, min_count: 5, vocab_size: 1000000, seq_len: 1000, split: line, holdout: 100000}
train: {steps: 31250, batch_size: 32}
checkpoint: {every: 10000}
log: {every: 100}
eval: {every: 10000}
