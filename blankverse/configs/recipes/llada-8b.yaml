# Masked diffusion in LLaDA's form, on its 8B shape, for 2.3 trillion tokens
objective: {name: llada}
model:
  preset: eurobert
  width: 4096
  layers: 32
  heads: 32
  ffn_width: 12288
  rope_theta: 500000
data: {vocab_size: 126464, seq_len: 4096}
train: {steps: 440000, batch_size: 1280, spike_guard: true}
optimizer: {learning_rate: 4.0e-4, warmup: 2000, schedule: wsd, cooldown: 0.48, final_ratio: 0.025, weight_decay: 0.1}
mesh: {data: 1, fsdp: -1}
