"""A regular package, or the `tests` that textstat installs would be imported in its place."""
