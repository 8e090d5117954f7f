"""Turns a sweep's options and recipes into plans of jobs."""
