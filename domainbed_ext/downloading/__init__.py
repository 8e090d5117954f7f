"""`download`: where the datasets are, and how they get into place."""
