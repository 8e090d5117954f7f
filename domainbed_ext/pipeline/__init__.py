"""From an index of files, through a decoded cache, to batches on the device."""
