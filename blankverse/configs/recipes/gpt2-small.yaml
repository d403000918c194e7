# Causal LM on GPT-2's 124M shape, with GPT-3's optimizer settings for that size
objective: {name: causal}
model: {preset: gpt2, width: 768, layers: 12, heads: 12}
data: {vocab_size: 50257, seq_len: 1024}
train: {steps: 600000, batch_size: 512, spike_guard: true}
optimizer: {learning_rate: 6.0e-4, warmup: 715, schedule: cosine, final_ratio: 0.1, weight_decay: 0.1}
log: {every: 100}
