"""One layer for local, bucket and hub paths."""
