"""Span corruption as in T5."""
