"""Masked diffusion as in MDLM and LLaDA, and what the other kinds of diffusion share with it."""
