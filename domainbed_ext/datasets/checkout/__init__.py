"""Runs the datasets of a DomainBed checkout, or of a fork, that is on PYTHONPATH."""
