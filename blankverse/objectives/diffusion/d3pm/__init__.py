"""D3PM: diffusion in discrete steps, which mask tokens or replace them uniformly."""
