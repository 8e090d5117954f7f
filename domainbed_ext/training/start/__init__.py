"""What a run starts from: its settings, its dataset, its fingerprints and its parent model."""
