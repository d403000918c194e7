# Does bidirectional context beat predicting every token? (Devlin et al., 2019, table 5)
extends: bert-tiny
settings:
  # With RoPE, a small encoder attends to neighbors from the start, so a short study measures more than that delay.
  model: {positions: rotary}
  data: {seq_len: 64}
  train: {batch_size: 32}
  eval: {every: null}
arms:
  mlm: {}
  causal: {objective: {name: causal}, model: {stack: decoder}}
flops: 7e12
