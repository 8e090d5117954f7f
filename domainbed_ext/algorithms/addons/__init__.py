"""What any algorithm can take by hyperparameter: weight averaging, a schedule and style augmentation."""
