"""From files of text to batches: readers, the tokenizer, the token store, row plans and the loader."""
