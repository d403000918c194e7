"""SEDD: masked diffusion whose network predicts ratios of probabilities."""
