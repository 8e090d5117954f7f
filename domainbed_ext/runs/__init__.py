"""What a run is: its arguments, identity, header, records, state and selection. Nothing here imports torch."""
