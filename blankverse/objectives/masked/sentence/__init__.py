"""Masked LM with a sentence task: BERT's next-sentence prediction, or ALBERT's sentence order."""
