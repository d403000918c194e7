"""Training several configs to the same compute, and saying what differs."""
