"""The work of the commands that score images with a trained model."""
