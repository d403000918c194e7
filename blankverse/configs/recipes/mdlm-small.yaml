# Masked diffusion in MDLM's form, at the size and for the steps of its OpenWebText model
objective: {name: mdlm}
model: {preset: modernbert, width: 768, layers: 12, heads: 12, ffn_width: 2048, window: null, rope_theta: 10000, tied_head: false, dropout: 0.1}
data: {vocab_size: 50258, seq_len: 1024}
train: {steps: 1000000, batch_size: 512, spike_guard: true}
optimizer: {learning_rate: 3.0e-4, warmup: 2500, schedule: linear, final_ratio: 1, weight_decay: 0, beta2: 0.999}
log: {every: 100}
