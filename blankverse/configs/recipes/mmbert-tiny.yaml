# Masked LM in three phases on a small ModernBERT: a batch size ramp, longer rows, and an anneal; about two minutes on two cores
extends: modernbert-tiny
train: {ramp_from: 8, ramp_steps: 60}
optimizer: {name: stable-adamw, schedule: constant}
phases:
  - {steps: 600}
  - steps: 150
    objective: {rate: 0.15}
    data: {seq_len: 256}
    train: {batch_size: 8}
    model: {rope_theta: 40000}
  - steps: 150
    optimizer: {schedule: cooldown, cooldown_shape: one_minus_sqrt, final_ratio: 0.02}
checkpoint: {every: 50}
