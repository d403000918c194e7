# Masked LM on ModernBERT-base's 149M shape, in its three phases: 2T tokens, extended to rows of 8,192 and then annealed
objective: {name: mlm, rate: 0.3}
model: {preset: modernbert, width: 768, layers: 22, heads: 12, ffn_width: 1152, rope_theta: 10000}
data: {vocab_size: 50368, seq_len: 1024}
train: {batch_size: 4608, ramp_from: 768, ramp_tokens: 50e9, spike_guard: true}
optimizer:
  name: stable-adamw
  learning_rate: 8.0e-4
  schedule: constant
  warmup_tokens: 3e9
  weight_decay: 0.0125  # 1e-5 a step at the peak rate.
  beta2: 0.98
  epsilon: 1.0e-6
  clip_norm: null
phases:
  - {tokens: 1719e9}
  - tokens: 250e9
    data: {seq_len: 8192}
    train: {batch_size: 576}
    model: {rope_theta: 160000}
    optimizer: {learning_rate: 3.0e-4, weight_decay: 0.0333}
  - tokens: 50e9
    optimizer: {schedule: cooldown, cooldown_shape: one_minus_sqrt, final_ratio: 0}
log: {every: 100}
