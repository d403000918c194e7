"""Diffusion-LM: Gaussian diffusion of learned word vectors."""
