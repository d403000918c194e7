# Causal LM on OLMoE's shape, with 1.3B of 6.9B parameters active, and 1,024 rows of 4,096 per step
objective: {name: causal}
model:
  preset: olmoe
  width: 2048
  layers: 16
  heads: 16
  experts: 64
  experts_per_token: 8
  expert_width: 1024
data: {vocab_size: 50304, seq_len: 4096}
train: {steps: 1220000, batch_size: 1024, spike_guard: true}
optimizer: {learning_rate: 4.0e-4, warmup: 2500, schedule: cosine, final_ratio: 0.1, weight_decay: 0.1}
mesh: {data: 1, fsdp: -1}
