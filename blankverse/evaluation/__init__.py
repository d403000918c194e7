"""Evaluation: perplexity, multiple choice, embeddings, probes, studies and reports."""
