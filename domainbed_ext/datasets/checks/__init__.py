"""Finds the copies of an image, and what a target shares with the sources."""
