"""What a run starts from: its settings, its fingerprints and its parent model."""
