"""Choosing the settings for speed: each candidate is compared with the plain path, and timed."""
