"""The typed schema of a run, its presets and recipes, and their loading. This package does not import JAX."""
