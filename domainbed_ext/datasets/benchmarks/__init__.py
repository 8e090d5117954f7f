"""Datasets with known domains."""
