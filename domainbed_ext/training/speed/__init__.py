"""The settings for speed, and what each does to an algorithm."""
