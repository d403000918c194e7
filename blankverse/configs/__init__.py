"""The typed schema of a run, its presets and recipes, and how they are loaded. Imports no JAX."""
