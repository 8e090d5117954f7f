"""Sweeps: recipes, jobs, their states, and launching."""
