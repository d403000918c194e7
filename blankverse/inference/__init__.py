"""Generating text: cached and speculative decoding, filling blanks, and the samplers of diffusion."""
