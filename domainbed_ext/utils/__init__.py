"""Helpers that know nothing of domain generalization: files, logs, text and limits."""
