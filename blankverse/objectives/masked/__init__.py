"""Objectives that corrupt or hide some of an encoder's tokens."""
