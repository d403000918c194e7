"""Fine-tuning: the five tasks, their readers and their metrics."""
