"""Masked language modelling as in BERT, with a fresh mask each time a row is seen."""
