"""Masked diffusion, as MDLM (Sahoo et al., 2024) and LLaDA (Nie et al., 2025) train it."""
