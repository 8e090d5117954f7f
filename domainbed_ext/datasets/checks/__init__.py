"""Checks for images that several domains share."""
