"""Checks a model at a new site."""
