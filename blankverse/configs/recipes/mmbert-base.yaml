# Multilingual masked LM on mmBERT-base's 307M shape: 60, 110 and then all languages, each a source, with ever fewer masks
extends: modernbert-base
data: {vocab_size: 256000, size_exponent: 0.7, top_sources: 60}
train: {ramp_tokens: 60e9}
optimizer: {weight_decay: 0.1, beta2: 0.95, epsilon: 1.0e-8}
phases:
  - {tokens: 2e12}
  - tokens: 600e9
    objective: {rate: 0.15}
    data: {seq_len: 8192, size_exponent: 0.5, top_sources: 110}
    train: {batch_size: 576}
    model: {rope_theta: 160000, window_rope_theta: 160000}
  - tokens: 100e9
    objective: {rate: 0.05}
    data: {size_exponent: 0.3, top_sources: null}
    optimizer: {schedule: cooldown, cooldown_shape: one_minus_sqrt, final_ratio: 0.02}
