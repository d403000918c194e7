"""Readers that turn text, JSON, CSV, Parquet, Arrow and ArrayRecord files into documents. Start with `corpus.py`."""
