"""One interface to SentencePiece models and `tokenizer.json` files, and the code that loads or trains them."""
