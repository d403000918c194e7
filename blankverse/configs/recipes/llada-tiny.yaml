# Masked diffusion in LLaDA's form, on a small ModernBERT; about two minutes on two cores
extends: mdlm-tiny
objective: {name: llada}
