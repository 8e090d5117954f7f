"""Using a trained model: loading, predicting, scoring and exporting."""
