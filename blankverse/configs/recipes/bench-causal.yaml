# Benchmark shape: a Llama of width 512 and 6 layers, 4 rows of 512 tokens
objective: {name: causal}
model: {preset: llama, width: 512, layers: 6, heads: 8, ffn_width: 1536, loss_chunk: 512}
data: {built_in_corpus: true, vocab_size: 32000, seq_len: 512, holdout: 0}
train: {steps: 12, batch_size: 4}
log: {every: 1}
