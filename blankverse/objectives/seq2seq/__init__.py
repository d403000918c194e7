"""Objectives that map a source to a target."""
