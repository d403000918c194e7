"""Sampling rows from token stores, as a pure function of the seed and the row number.

`mixture` assigns a row to a source, and `shuffle` assigns it one of that source's `windows`, which avoid the `holdout`.
`stream` reads a window's tokens from the store, and `read_ahead` caches them in larger chunks.
"""
