"""Diffusion objectives: MDLM, LLaDA, SEDD, D3PM and Diffusion-LM."""
