"""Exports a model to a file that loads without this package."""
