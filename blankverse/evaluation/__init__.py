"""Judging a model: its loss on held-out text."""
