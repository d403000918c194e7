"""Training objectives, in families. Each has a host half (`host.py`, NumPy) and a device half (`device.py`, JAX)."""
