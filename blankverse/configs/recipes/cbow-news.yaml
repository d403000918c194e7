# The first word2vec paper's CBOW: 300 wide, four words on each side, a hierarchical softmax, three epochs of 783M words
objective: {name: cbow, width: 300, window: 4, dynamic_window: false, output: hierarchical, subsample: 0}
data: {kind: words, vocab_size: 1000000, seq_len: 1000, split: line, holdout: 100000}
train: {steps: 73400, batch_size: 32}
optimizer: {learning_rate: 0.025}
checkpoint: {every: 10000}
log: {every: 100}
eval: {every: 10000}
