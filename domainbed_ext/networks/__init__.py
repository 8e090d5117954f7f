"""Feature extractors and classifier heads, under DomainBed's names."""

from domainbed_ext.networks.featurizer import SPACE, Classifier, Featurizer

__all__ = ["SPACE", "Classifier", "Featurizer"]
