"""A target text for each source text."""
