"""Objectives that predict the next token: causal LM, fill-in-the-middle (FIM) and multi-token prediction (MTP)."""
