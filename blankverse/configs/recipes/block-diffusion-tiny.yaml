# Block diffusion (BD3-LM) in blocks of 4 tokens, on a small ModernBERT; about two minutes on two cores
extends: mdlm-tiny
objective: {name: block-diffusion}
train: {steps: 550}
