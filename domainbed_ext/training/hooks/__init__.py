"""The hooks that come with the training loop."""
