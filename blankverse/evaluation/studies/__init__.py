"""Studies: training several configs with the same compute, and testing how they differ."""
