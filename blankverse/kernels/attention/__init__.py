"""Mask descriptions, the attention backends that run them, and the choice of a backend."""
