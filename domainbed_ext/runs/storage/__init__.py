"""A run's folder: its files, its state and its model."""
