"""A model as a `torch.export` program, checked by loading it again."""

import io
import json
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from domainbed_ext.inference.exports import check as export_check
from domainbed_ext.inference.exports.check import Expected
from domainbed_ext.inference.model import TrainedModel

METADATA_FILE = "model.json"
_ADVICE = (
    "Tracing freezes Python values in predict, such as a counter or a branch on the batch's size. "
    "domainbed_ext.load_model runs the model as it is."
)


def convert(model: TrainedModel, metadata: dict[str, Any]) -> bytes:
    batch = {0: torch.export.Dim.AUTO}  # type: ignore[attr-defined]
    program = torch.export.export(model, (torch.zeros(2, *model.input_shape),), dynamic_shapes=(batch,))
    if not program.range_constraints:
        raise ValueError("its predict would take one batch size alone. len(x) has that effect, and x.shape[0] has not.")
    # Stack traces would put this machine's paths into the file.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    archive = io.BytesIO()
    torch.export.save(program, archive, extra_files={METADATA_FILE: json.dumps(metadata)})
    return archive.getvalue()


def expected_outputs(model: TrainedModel) -> Expected:
    """Batches of random images, and the model's scores for them."""
    batches = list(export_check.random_batches(model.input_shape))
    return [(images, [scores]) for images, scores in zip(batches, _seeded_scores(model, batches), strict=True)]


def check(content: bytes, expected: Expected) -> float:
    """The greatest difference of a score."""
    program = torch.export.load(io.BytesIO(content)).module()
    found = _seeded_scores(program, (images for images, _ in expected))
    return max(
        export_check.checked_gap(ours, theirs, "The export's scores", _ADVICE)
        for (_, (ours,)), theirs in zip(expected, found, strict=True)
    )


@torch.no_grad()
def _seeded_scores(model: Callable[[Tensor], Tensor], batches: Iterable[Tensor]) -> list[Tensor]:
    """A `predict` may sample, as Monte Carlo dropout does."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return [model(images) for images in batches]
