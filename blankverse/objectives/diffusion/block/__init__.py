"""Block diffusion (BD3-LM): masked diffusion inside each block, and autoregression from block to block."""
