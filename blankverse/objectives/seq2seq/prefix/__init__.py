"""Prefix LM: the end of each text is predicted from its start, which is read in both directions."""
