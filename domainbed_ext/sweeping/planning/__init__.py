"""Turns flags and recipes into jobs."""
