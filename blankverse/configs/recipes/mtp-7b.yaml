# Multi-token prediction of four tokens with parallel heads and 32 layers in all, as in Meta's 7B model, for a trillion tokens
objective: {name: mtp, heads: parallel, depth: 3}
model: {preset: llama, width: 4096, layers: 29, heads: 32, ffn_width: 11008}
data: {vocab_size: 32000, seq_len: 4096}
train: {steps: 136240, batch_size: 1792, spike_guard: true}
optimizer: {learning_rate: 3.0e-4, warmup: 2000, schedule: cosine, final_ratio: 0.03, weight_decay: 0.1}
mesh: {data: 1, fsdp: -1}
