"""The functions that fetch and inspect datasets."""
