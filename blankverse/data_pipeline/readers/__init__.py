"""Documents from the files that people have. `corpus.py` is the way in."""
