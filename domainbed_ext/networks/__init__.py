"""Feature extractors and classifier heads, under DomainBed's names."""

from domainbed_ext.networks.featurizer import SPACE, Classifier, Featurizer, context

__all__ = ["SPACE", "Classifier", "Featurizer", "context"]
