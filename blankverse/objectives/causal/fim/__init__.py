"""Causal LM on texts whose middles are moved to their ends."""
