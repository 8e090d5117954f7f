"""Pages and figures about a trained model."""
