"""Which tokens of the stores each row of each step holds."""
