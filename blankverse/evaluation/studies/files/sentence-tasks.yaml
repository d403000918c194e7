# Does a sentence task help, and does either teach the other? (Lan et al., 2020, table 5)
extends: bert-tiny
settings:
  model: {positions: rotary}
  data: {seq_len: 128}  # SOP drops sentences that cross a row's edges, which would be much of a shorter row.
  train: {batch_size: 16}
  eval: {every: null}
arms:
  none: {objective: {format: segment-pair}}
  nsp: {objective: {name: nsp}}
  sop: {objective: {name: sop}}
cross_tests:
  mlm: {name: mlm, format: segment-pair}
  nsp: {name: nsp}
  sop: {name: sop}
flops: 5e12
