# Causal LM on Qwen3-30B-A3B's shape, with 1,024 rows of 4,096 per step. Its own optimizer settings are not published
objective: {name: causal}
model:
  preset: qwen3-moe
  width: 2048
  layers: 48
  heads: 32
  kv_heads: 4
  head_width: 128
  experts: 128
  experts_per_token: 8
  expert_width: 768
data: {vocab_size: 151936, seq_len: 4096}
train: {steps: 500000, batch_size: 1024, spike_guard: true}
optimizer: {learning_rate: 3.0e-4, warmup: 2000, schedule: cosine, final_ratio: 0.1, weight_decay: 0.1}
mesh: {data: 1, fsdp: -1}
