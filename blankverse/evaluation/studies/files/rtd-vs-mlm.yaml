# Is a loss at every position worth a generator's compute? (Clark et al., 2020, figure 4)
extends: bert-tiny
settings:
  model: {positions: rotary}
  data: {seq_len: 64}
  train: {batch_size: 32}
  eval: {every: null}
arms:
  mlm: {}
  rtd: {objective: {name: rtd}}
flops: 7e12
