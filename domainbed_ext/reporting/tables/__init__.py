"""Builds a table, with its notes, from its description."""
