"""A run as a `torch.export` program."""

import io
import json
from pathlib import Path

import torch
from torch import nn

from domainbed_ext import files
from domainbed_ext.algorithms import BatchedAlgorithm
from domainbed_ext.errors import UserError
from domainbed_ext.inference import model as trained
from domainbed_ext.networks import adapters
from domainbed_ext.runs import formats

METADATA_FILE = "model.json"
_OTHER_FORMATS = (
    ".onnx", ".ort", ".tflite", ".pb", ".engine", ".trt",
    ".mlmodel", ".mlpackage", ".safetensors", ".h5", ".pkl", ".pth", ".ts", ".torchscript",
)  # fmt: skip


def export(run: Path, output: Path) -> None:
    """Images in [0, 1], in batches of any size, to scores. The class names travel in the archive."""
    if output.suffix.lower() in _OTHER_FORMATS:
        raise UserError(
            f"export writes a torch.export archive, and {output.name} would pass for another format. Name it .pt2."
        )
    model = trained.load(run).requires_grad_(False)
    algorithm = model.algorithm
    adapters.merge(algorithm)
    if isinstance(algorithm, BatchedAlgorithm):  # only what predicts goes into the file
        predictor = algorithm.network if algorithm.average is None else algorithm.average.model
        model.algorithm = _Predicting(predictor)  # type: ignore[assignment]
    try:
        batch = {0: torch.export.Dim.AUTO}  # type: ignore[attr-defined]
        program = torch.export.export(model, (torch.zeros(2, *model.input_shape),), dynamic_shapes=(batch,))
    except Exception as error:  # tracing fails with many unrelated types
        raise UserError(f"{model.args.algorithm} cannot be exported: {str(error).splitlines()[0]}") from None
    metadata = {
        "format_version": formats.EXPORT.version,
        "class_names": model.class_names,
        "input_shape": model.input_shape,
        "algorithm": model.args.algorithm,
        "backbone": model.info["backbone"],
    }
    # Stack traces would put this machine's paths into the file.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    archive = io.BytesIO()
    torch.export.save(program, archive, extra_files={METADATA_FILE: json.dumps(metadata)})
    with files.atomic_file(output) as file:
        file.write(archive.getbuffer())


class _Predicting(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.predict = network
