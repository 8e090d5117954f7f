"""Ways to perturb the style of a batch in training: of its feature maps, or of its Fourier amplitudes."""
