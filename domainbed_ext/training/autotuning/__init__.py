"""Chooses a run's speed settings. Each candidate is compared with the plain settings, and timed."""
