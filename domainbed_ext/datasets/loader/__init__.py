"""Turns an index of files into batches on the device, through a cache."""
