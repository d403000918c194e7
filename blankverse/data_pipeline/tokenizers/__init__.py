"""One interface over SentencePiece models and `tokenizer.json`, and how each is read or trained."""
