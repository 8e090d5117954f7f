"""Exports a model as a `torch.export` program, and checks it by loading it again."""

import io
import json
from collections.abc import Sequence
from typing import Any

import torch

from domainbed_ext.inference.exports.check import Example, compare
from domainbed_ext.inference.exports.outputs import Exported

_METADATA_FILE = "model.json"
_ADVICE = (
    "Tracing freezes Python values in predict, such as a counter or a branch on the batch's size. "
    "domainbed_ext.load_model runs the model as it is."
)


def convert(model: Exported, metadata: dict[str, Any]) -> bytes:
    """Returns the content of the file. The metadata is stored inside it as JSON."""
    any_batch_size = {0: torch.export.Dim.AUTO}  # type: ignore[attr-defined]
    images = torch.zeros(2, *model.input_shape)
    program = torch.export.export(model, (images,), dynamic_shapes=(any_batch_size,), strict=False)
    if not program.range_constraints:
        raise ValueError("its predict would take one batch size alone. len(x) has that effect, and x.shape[0] has not.")
    # Stack traces would put the user's paths into the file.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    archive = io.BytesIO()
    torch.export.save(program, archive, extra_files={_METADATA_FILE: json.dumps(metadata)})
    return archive.getvalue()


def check(content: bytes, examples: Sequence[Example]) -> float:
    """Returns the greatest difference between the file's outputs and the model's, and raises if it is too great."""
    return compare(torch.export.load(io.BytesIO(content)).module(), examples, _ADVICE)
