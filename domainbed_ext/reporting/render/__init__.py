"""Writes a report as text, Markdown, LaTeX, HTML or a DataFrame, and draws figures."""
