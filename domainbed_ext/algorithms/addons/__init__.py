"""The add-ons that an algorithm takes by hyperparameter: a weight average, a schedule and style augmentation.

`catalog` declares their hyperparameters. `averages`, `schedule` and `styling` each attach one to a finished algorithm.
`BatchedAlgorithm.take_step` then drives them. `wrapping` does the same for classes that bring their own `update`.
"""
