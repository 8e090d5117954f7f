"""Sweeps. A request becomes plans of jobs, a survey finds those that are missing, and a launcher runs them."""
