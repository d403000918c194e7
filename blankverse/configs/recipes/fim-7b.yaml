# Fill in the middle at a rate of 0.5 on DeepSeek-Coder 6.7B's shape, for two trillion tokens
objective: {name: fim, fim_rate: 0.5, spm_share: 0, fim_tokens: deepseek}
model: {preset: llama, width: 4096, layers: 32, heads: 32, ffn_width: 11008, rope_theta: 100000}
data: {vocab_size: 32256, seq_len: 4096}
train: {steps: 212000, batch_size: 2304, spike_guard: true}
optimizer: {learning_rate: 4.2e-4, warmup: 2000, schedule: cosine, final_ratio: 0.1, weight_decay: 0.1}
mesh: {data: 1, fsdp: -1}
