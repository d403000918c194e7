"""Objectives: each is a folder with a host half (`host.py`, NumPy) and a device half (`device.py`, JAX)."""
