"""The numbers of DomainBed's training transform."""

CROP_AREA = (0.7, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
JITTER = 0.3
GRAYSCALE_PROBABILITY = 0.1
