"""Starts an algorithm's heads from the text tower's embedding of the class names: `"head_init": "text"`."""

from typing import Any

import torch

from domainbed_ext.algorithms.addons import layers
from domainbed_ext.algorithms.addons.state import refuse
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks.backbones import build, text_tower


@torch.no_grad()
def start_from_text(algorithm: Any, hparams: Hparams) -> None:
    """Sets every linear head. A model that is built with random weights is about to be loaded, and is left alone."""
    if hparams.get("weights") == build.RANDOM_WEIGHTS:
        return
    text_tower.check(hparams)
    if not isinstance(layers.trained_featurizers(algorithm)[0].rescale, text_tower.UnitLength):
        refuse(algorithm, "head_init", "it does not give its hyperparameters to its featurizer")
    weight, bias = text_tower.head(
        hparams["backbone"], text_tower.class_texts(algorithm.class_names, hparams["prompt"])
    )
    if algorithm.uncertainty_mass(torch.zeros(1, len(weight))) is not None:
        # An evidential head reads the level of its scores too. SigLIP's would give no class any evidence, and CLIP's
        # would give every class a great deal. Scores with a mean of zero favour the same class.
        weight, bias = weight - weight.mean(0), 0.0
    for head in layers.linear_heads(algorithm):
        head.weight.copy_(weight)
        if head.bias is not None:
            head.bias.fill_(bias)
