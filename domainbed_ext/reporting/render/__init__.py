"""Writes tables as text, LaTeX, HTML and figures."""
