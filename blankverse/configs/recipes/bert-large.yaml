# Masked LM on BERT-large's 340M shape, with dynamic masks and no sentence task
extends: bert-base
model: {width: 1024, layers: 24, heads: 16}
