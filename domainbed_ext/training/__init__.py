"""One run: its arguments, its loop, its checkpoints."""
