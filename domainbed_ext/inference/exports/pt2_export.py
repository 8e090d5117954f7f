"""Exports a model as a `torch.export` program, and checks it by loading it again."""

import io
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from domainbed_ext.inference.exports.check import Example, check_difference, random_batches
from domainbed_ext.inference.model import TrainedModel

_METADATA_FILE = "model.json"
_ADVICE = (
    "Tracing freezes Python values in predict, such as a counter or a branch on the batch's size. "
    "domainbed_ext.load_model runs the model as it is."
)


def convert(model: TrainedModel, metadata: dict[str, Any]) -> bytes:
    """Returns the content of the file. The metadata is stored inside it as JSON."""
    any_batch_size = {0: torch.export.Dim.AUTO}  # type: ignore[attr-defined]
    program = torch.export.export(model, (torch.zeros(2, *model.input_shape),), dynamic_shapes=(any_batch_size,))
    if not program.range_constraints:
        raise ValueError("its predict would take one batch size alone. len(x) has that effect, and x.shape[0] has not.")
    # Stack traces would put the user's paths into the file.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    archive = io.BytesIO()
    torch.export.save(program, archive, extra_files={_METADATA_FILE: json.dumps(metadata)})
    return archive.getvalue()


def make_examples(model: TrainedModel) -> list[Example]:
    """Returns batches of random images with the model's scores."""
    batches = random_batches(model.input_shape)
    return [Example(images, [scores]) for images, scores in zip(batches, _seeded_scores(model, batches), strict=True)]


def check(content: bytes, examples: Sequence[Example]) -> float:
    """Returns the greatest difference between the file's scores and the model's, and raises if it is too great."""
    program = torch.export.load(io.BytesIO(content)).module()
    exported_scores = _seeded_scores(program, [example.images for example in examples])
    differences = []
    for example, scores in zip(examples, exported_scores, strict=True):
        differences.append(check_difference(example.outputs[0], scores, "The export's scores", _ADVICE))
    return max(differences)


@torch.no_grad()
def _seeded_scores(model: Callable[[Tensor], Tensor], batches: Sequence[Tensor]) -> list[Tensor]:
    """Returns each batch's scores under a fixed seed, because a `predict` may sample, as Monte Carlo dropout does."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return [model(images) for images in batches]
