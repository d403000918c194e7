# Span corruption on T5-base's 220M shape, with the paper's baseline schedule
objective: {name: span}
model: {preset: t5, width: 768, layers: 12, heads: 12, dropout: 0.1, ffn_dropout: 0.1, attention_dropout: 0.1}
data: {vocab_size: 32100, seq_len: 512}
train: {steps: 524288, batch_size: 128, z_loss: 1.0e-4, spike_guard: true}
optimizer:
  {name: adafactor, learning_rate: 0.01, warmup: 10000, schedule: inverse_sqrt, weight_decay: 0, clip_norm: null}
log: {every: 100}
