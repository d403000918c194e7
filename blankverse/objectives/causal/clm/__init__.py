"""Causal language modelling: each position predicts the next token."""
