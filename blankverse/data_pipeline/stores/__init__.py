"""Tokenized corpora, read in place from a disk or a bucket: our own stores, and Megatron pairs."""
