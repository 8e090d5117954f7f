"""`keep_head`: a run starts from the head of the model that `weights` names, as well as from its backbone."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from domainbed_ext.errors import UserError, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks import weights
from domainbed_ext.networks.backbones import RANDOM_WEIGHTS

# The heads that predict: that of the average, where there is one, and else that of the network.
_PLACES = ("average.model.1", "network.1")


def load(algorithm: nn.Module, hparams: Hparams, class_names: Sequence[str]) -> None:
    """Does nothing without "keep_head"."""
    if not hparams.get("keep_head"):
        return
    path = hparams["weights"]
    saved = None if path in (None, RANDOM_WEIGHTS) else weights.load(Path(path).expanduser())
    if not (isinstance(saved, dict) and "class_names" in saved and "model_dict" in saved):
        raise UserError('"keep_head" needs "weights" to be the model of a run, such as its model_best.pkl.')
    if saved["class_names"] != list(class_names):
        raise UserError(
            f"The head of {path} is for the classes {examples(saved['class_names'])}, and the data has "
            f'{examples(class_names)}. Leave "keep_head" out, to train a new head.'
        )
    stored = [
        {
            key.removeprefix(f"{place}."): value
            for key, value in saved["model_dict"].items()
            if key.startswith(f"{place}.")
        }
        for place in _PLACES
    ]
    state = stored[0] or stored[1]
    heads = [module for name, module in algorithm.named_modules(remove_duplicate=False) if name in _PLACES]
    heads += getattr(algorithm, "domain_heads", [])  # CMCL's head is their mean
    shapes = {key: value.shape for key, value in state.items()}
    if not heads or shapes != {key: value.shape for key, value in heads[0].state_dict().items()}:
        raise UserError(
            f"The head of {path}, from {saved['args']['algorithm']}, has another shape than this run's. Train with its "
            'algorithm, settings and number of source domains, or leave "keep_head" out.'
        )
    for head in heads:
        head.load_state_dict(state)
