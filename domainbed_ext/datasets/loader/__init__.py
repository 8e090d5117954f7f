"""Turns a dataset into batches: the caches of images and features, the augmentation and the sampling."""
