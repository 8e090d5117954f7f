"""Turns class names into a linear head, with the text tower of a CLIP or a SigLIP.

Such a model scores an image's features f by scale * cos(P f, t) + bias, where t embeds a class's text and P is CLIP's
visual projection. That is a linear head on f / |P f|. So a featurizer only has to end in `UnitLength`, and a saved
model needs no text tower.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_ext.errors import UserError, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks.backbones import build, hub, hub_files
from domainbed_ext.utils.progress import progress

_SLOT = "{}"
_TEXTS_AT_ONCE = 32
_LEADING_NUMBER = re.compile(r"^\d+[._\- ]+")
# Words end at an underscore, at a hyphen, and before a capital as in "SeaLake", but not as in "iPhone".
_BETWEEN_WORDS = re.compile(r"[_\-\s]+|(?<=[a-z]{2})(?=[A-Z][a-z])")


class UnitLength(nn.Module):
    """Divides an image's features by the length of its embedding.

    It also multiplies them by the root of their number. They are then about as large as a backbone's own, for which the
    default learning rates and the weights of penalties were chosen.
    """

    gram: Tensor | None

    def __init__(self, name: str, width: int, pretrained: bool) -> None:
        super().__init__()
        gram = None
        if hub_files.is_hub(name) and hub_files.config(name)["model_type"] == "clip_vision_model":
            gram = _gram(name, _description(name)).clone() if pretrained else torch.eye(width)
        # This is P'P, whose shape follows from the image tower alone.
        self.register_buffer("gram", gram)

    def forward(self, features: Tensor) -> Tensor:
        weighted = features if self.gram is None else features @ self.gram
        return features * (weighted * features).mean(1, keepdim=True).clamp_min(1e-12).rsqrt()


def check(hparams: Hparams) -> None:
    """Raises UserError unless the backbone has a pretrained text tower and a tokenizer, and the prompt has a `{}`."""
    name = hparams["backbone"]
    if not (hub_files.is_hub(name) and hub_files.image_text_config(name)):
        raise UserError(
            f'ZeroShot and "head_init": "text" need the text tower of a CLIP or a SigLIP, and {name} has none. Name a '
            'whole model of either family, such as "backbone": "hf:google/siglip-base-patch16-224".'
        )
    if hparams["weights"] == build.RANDOM_WEIGHTS:
        raise UserError('A text tower with random weights knows no class name. Leave "weights" out.')
    if _SLOT not in hparams["prompt"]:
        raise UserError(f'"prompt" needs {_SLOT} where the class name goes, and "{hparams["prompt"]}" has none.')
    hub_files.tokenizer_folder(name)


def class_texts(class_names: Sequence[str], prompt: str) -> list[str]:
    """Returns each class's text, in lower case. Raises UserError if the classes are named by numbers."""
    numbered = [name for name in class_names if not any(map(str.isalpha, name))]
    if len(class_names) > 1 and len({re.sub(r"\d", "", name) for name in class_names}) == 1:
        numbered = list(class_names)
    if numbered:
        raise UserError(
            f"A head from text needs class names that say what an image shows, and these are named by numbers: "
            f"{examples(numbered)}. Name the class folders, or the sheet's labels, in words."
        )
    if all(map(_LEADING_NUMBER.match, class_names)):
        without_numbers = [_LEADING_NUMBER.sub("", name) for name in class_names]
        # The numbers only order the classes, unless they are needed to tell two apart.
        if len(set(without_numbers)) == len(class_names):
            class_names = without_numbers
    return [prompt.replace(_SLOT, _BETWEEN_WORDS.sub(" ", name).strip()).lower() for name in class_names]


def head(name: str, texts: Sequence[str]) -> tuple[Tensor, float]:
    """Returns the weight and the bias with which the output of `UnitLength` gives the model's own scores."""
    return _head(name, _description(name), tuple(texts))


def _description(name: str) -> str:
    """Returns a text that changes with the model's weights, so that nothing stale is kept for its name."""
    return build.describe({"backbone": name, "weights": None})


@functools.lru_cache(maxsize=8)
@torch.no_grad()
def _head(name: str, description: str, texts: tuple[str, ...]) -> tuple[Tensor, float]:
    """Embeds the texts once for all jobs of a worker. The text tower is not kept."""
    model = _whole_model(name)
    tokens = _tokens(name, texts, model.config.text_config.max_position_embeddings)
    batches = progress("Embedding the class names", " batches", tokens.split(_TEXTS_AT_ONCE))
    embeddings = torch.cat([model.get_text_features(input_ids=batch).pooler_output for batch in batches])
    weight = F.normalize(embeddings, dim=1)
    if hasattr(model, "visual_projection"):
        weight = weight @ _projection(model)
    return weight * model.logit_scale.exp() / math.sqrt(weight.shape[1]), float(getattr(model, "logit_bias", 0))


@functools.lru_cache(maxsize=2)
@torch.no_grad()
def _gram(name: str, description: str) -> Tensor:
    projection = _projection(_whole_model(name))
    return projection.T @ projection


def _projection(clip: Any) -> Tensor:
    """Returns CLIP's visual projection, scaled to keep a vector's length on average. That changes no cosine."""
    weight = clip.visual_projection.weight
    return weight * math.sqrt(weight.shape[1]) / weight.norm()


def _whole_model(name: str) -> Any:
    config = hub_files.image_text_config(name)
    if config is None:
        raise UserError(f"{name} has no text tower.")
    # The random state is left alone, so that a run does not depend on whether an earlier job loaded the model.
    with torch.random.fork_rng(devices=[]):
        return hub.create_model(name, config, pretrained=True)[0].eval()


def _tokens(name: str, texts: Sequence[str], length: int) -> Tensor:
    """Returns the texts' tokens, padded to the tower's whole length, since SigLIP reads its embedding from the last."""
    rows = hub.load_tokenizer(name)(list(texts), padding="max_length", max_length=length, verbose=False)["input_ids"]
    counts = Counter(map(tuple, rows))
    for text, row in zip(texts, rows, strict=True):
        if len(row) > length:
            raise UserError(f'{name} reads {length} tokens, and "{text}" has {len(row)}. Shorten "prompt" or the name.')
    alike = [f'"{text}"' for text, row in zip(texts, rows, strict=True) if counts[tuple(row)] > 1]
    if alike:
        raise UserError(f"{name} cannot tell {examples(alike)} apart. Name these classes in words that it knows.")
    return torch.tensor(rows)
