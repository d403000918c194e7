"""Conversion of weights, configs and tokenizers to and from Hugging Face. Only `verifier` needs PyTorch."""
