"""Masked language modelling as in BERT and RoBERTa, with their input formats and several ways to select."""
