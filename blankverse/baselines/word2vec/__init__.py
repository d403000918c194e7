"""CBOW and skip-gram (Mikolov et al., 2013)."""
