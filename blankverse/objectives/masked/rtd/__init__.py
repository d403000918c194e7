"""Replaced-token detection as in ELECTRA."""
