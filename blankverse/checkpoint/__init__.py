"""Saving and restoring checkpoints, the run folder, opening a pretrained model, and export."""
