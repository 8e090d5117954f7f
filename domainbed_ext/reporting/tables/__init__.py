"""Builds tables from runs."""
