"""Weight, config and tokenizer mappings to Hugging Face. Only `verify` needs PyTorch."""
