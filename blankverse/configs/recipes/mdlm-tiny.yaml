# Masked diffusion in MDLM's form, on a small ModernBERT; about two minutes on two cores
extends: modernbert-tiny
objective: {name: mdlm}
train: {steps: 700}
