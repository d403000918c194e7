# Gaussian diffusion of word vectors, on a small ModernBERT; about two minutes on two cores
extends: mdlm-tiny
objective: {name: diffusion-lm}
train: {steps: 1000}
