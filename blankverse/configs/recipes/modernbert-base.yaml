# Masked LM on ModernBERT-base's 149M shape: its first phase, with rows of 1,024 tokens and 30% masked
objective: {name: mlm, rate: 0.3}
model: {preset: modernbert, width: 768, layers: 22, heads: 12, ffn_width: 1152, rope_theta: 10000}
data: {vocab_size: 50368, seq_len: 1024}
train: {steps: 364000, batch_size: 4608}
optimizer:
  {learning_rate: 8.0e-4, warmup: 640, schedule: wsd, cooldown: 0.03, weight_decay: 0.0125, beta2: 0.98, epsilon: 1.0e-6}
log: {every: 100}
