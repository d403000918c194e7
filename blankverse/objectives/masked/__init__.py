"""Objectives that corrupt or hide an encoder's tokens: those of BERT, ALBERT, SpanBERT, ELECTRA and XLNet."""
