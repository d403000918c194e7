"""The models that came before the Transformer, and classic measures of how predictable a text is.

These are plug-ins: only `api.py`, `cli/` and the tables in `plugins.py` name them. Bengio's network and ELMo are
objectives for the trainer. N-grams and word2vec have no dense gradient, so they have their own training loops, which
share the trainer's data and run folders.
"""
