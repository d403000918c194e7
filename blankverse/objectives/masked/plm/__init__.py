"""Permutation language modeling, as in XLNet."""
