"""Inference: autoregressive and speculative decoding, mask filling, diffusion samplers and batched forward passes."""
