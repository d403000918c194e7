"""N-gram language models, counted with array operations."""
