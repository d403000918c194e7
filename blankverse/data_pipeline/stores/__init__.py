"""Tokenized corpora, read in place from a disk or a bucket: the stores of `prepare`, and Megatron datasets."""
