# D3PM with absorbing noise, at the size and row length of its LM1B model
extends: mdlm-small
objective: {name: d3pm}
data: {vocab_size: 8192, seq_len: 128}
optimizer: {learning_rate: 5.0e-4, warmup: 10000, schedule: inverse_sqrt}
