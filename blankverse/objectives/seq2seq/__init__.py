"""Objectives that map a source to a target: span corruption, prefix LM and UL2."""
