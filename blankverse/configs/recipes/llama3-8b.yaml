# Causal LM on Llama 3.1 8B's shape, with 256 rows of 8,192 per step
objective: {name: causal}
model:
  preset: llama
  width: 4096
  layers: 32
  heads: 32
  kv_heads: 8
  ffn_width: 14336
  norm_epsilon: 1.0e-5
  rope_theta: 500000
  rope_scaling: llama3
  rope_factor: 8
  rope_original_positions: 8192
data: {vocab_size: 128256, seq_len: 8192}
train: {steps: 500000, batch_size: 256, spike_guard: true}
optimizer: {learning_rate: 3.0e-4, warmup: 2000, schedule: cosine, final_ratio: 0.1, weight_decay: 0.1}
mesh: {data: 1, fsdp: -1}
