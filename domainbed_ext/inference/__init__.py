"""Uses a trained model: loads it, scores images with it, calibrates it and exports it."""
