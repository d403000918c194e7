# Which size of causal model suits a budget? (Hoffmann et al., 2022, approach 3)
extends: llama-tiny
settings:
  data: {vocab_size: 512, seq_len: 64, holdout: 0.02}
  model: {tied_head: true, kv_heads: null}
  optimizer: {schedule: linear, final_ratio: 0, warmup: 0.1}
  eval: {every: null}
# A narrower model needs a higher learning rate.
arms:
  width-16: {model: {width: 16, heads: 1, ffn_width: 48}, optimizer: {learning_rate: 1.6e-2}}
  width-32: {model: {width: 32, heads: 2, ffn_width: 96}, optimizer: {learning_rate: 1.1e-2}}
  width-48: {model: {width: 48, heads: 3, ffn_width: 144}, optimizer: {learning_rate: 8e-3}}
  width-64: {model: {width: 64, heads: 4, ffn_width: 192}, optimizer: {learning_rate: 6e-3}}
  width-96: {model: {width: 96, heads: 6, ffn_width: 288}, optimizer: {learning_rate: 4e-3}}
flops: [2.5e11, 5e11, 1e12]
seeds: 1
