"""Objectives that predict the next token with a decoder."""
