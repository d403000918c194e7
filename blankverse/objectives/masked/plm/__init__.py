"""Permutation language modelling as in XLNet."""
