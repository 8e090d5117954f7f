"""The device and the speed settings of a run, and what each setting does to an algorithm."""
