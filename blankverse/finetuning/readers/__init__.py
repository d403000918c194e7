"""Reading labelled files."""
