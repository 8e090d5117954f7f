"""Sets up one run, trains it, and keeps its checkpoints."""
