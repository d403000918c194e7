"""UL2: a mixture of denoisers, on an encoder-decoder or a prefix decoder."""
