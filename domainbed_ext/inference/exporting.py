"""A run as one file that needs no domainbed_ext: ONNX, or a `torch.export` program."""

import io
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from domainbed_ext import extras, files, log
from domainbed_ext.algorithms import Algorithm, BatchedAlgorithm, bookkeeping
from domainbed_ext.datasets import decoding
from domainbed_ext.errors import UserError, raise_if_out_of_memory
from domainbed_ext.inference import model as trained
from domainbed_ext.inference import onnx_export
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.networks import adapters
from domainbed_ext.runs import formats, outputs

METADATA_FILE = "model.json"
_OTHER_FORMATS = (
    ".ort", ".tflite", ".pb", ".engine", ".trt",
    ".mlmodel", ".mlpackage", ".safetensors", ".h5", ".pkl", ".pth", ".ts", ".torchscript",
)  # fmt: skip


def export(run: Path, output: Path, calibration: Path | None = None) -> None:
    """Images in [0, 1], in batches of any size, to scores. The name's ending chooses the format."""
    outputs.check([output], [run])
    as_onnx = output.suffix.lower() == ".onnx"
    if output.suffix.lower() in _OTHER_FORMATS:
        raise UserError(f"{output.name} would pass for a format that export does not write. Name it .pt2 or .onnx.")
    if as_onnx:
        extras.require("onnx", "Exporting to ONNX")
    model = trained.load(run, calibration=calibration).requires_grad_(False)
    outputs.check([output], trained.files_of([run], [model], calibration))
    trained.finite(model(torch.full((2, *model.input_shape), 0.5)))
    metadata = _metadata(model)
    # Opened first, so that a path that cannot be written is found before the work.
    with files.atomic_file(output) as file:
        expected = onnx_export.expected_outputs(model) if as_onnx else []
        _keep_what_predicts(model)
        try:
            content = onnx_export.convert(model, metadata) if as_onnx else _as_program(model, metadata)
            gap = onnx_export.check(content, expected) if as_onnx else None
        except UserError:
            raise
        except Exception as error:  # tracing fails with many unrelated types
            raise_if_out_of_memory(error)
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UserError(f"{model.args.algorithm} on {model.info['backbone']} cannot be exported: {cause}") from None
        file.write(content)
    if gap is not None:
        calibrated = "calibrated" if model.calibration else "not calibrated: see the command calibrate"
        log.info(f"In onnxruntime its probabilities are within {gap:.1e} of the model's. They are {calibrated}.")


def _metadata(model: TrainedModel) -> dict[str, Any]:
    fitted = model.calibration
    preprocessing = {
        "color": "RGB, turned by its EXIF orientation, with transparency on white",
        "resize": "to the input's height and width, whatever its aspect, with Pillow's bilinear filter",
        "values": "float32 in [0, 1], as (batch, channel, height, width); the model normalises them itself",
        "pixel_range": model.hparams.get("pixel_range") or list(decoding.FULL_RANGE),
        "depth": (
            "a grayscale file of more than 8 bits becomes floor(256 * (value - low) / (high - low + 1)), clipped to 0 "
            "to 255, with low and high from pixel_range; floating-point files have no + 1, and NaN is low; 16-bit "
            "colour files keep their upper 8 bits"
        ),
        "order": ["depth", "color", "resize", "values"],
        "normalization_in_the_model": {name: model.hparams.get(f"pixel_{name}") for name in ("mean", "std")},
    }
    return {
        "format_version": formats.EXPORT.version,
        "class_names": model.class_names,
        "input_shape": model.input_shape,
        "algorithm": model.args.algorithm,
        "backbone": model.info["backbone"],
        "preprocessing": preprocessing if model.preprocessor is not None else None,
        "temperature": model.temperature,
        "uncertainty_thresholds": fitted and {f"{n / 100:g}": fitted.threshold(n / 100) for n in range(1, 100)},
    }


def _keep_what_predicts(model: TrainedModel) -> None:
    if type(model.algorithm).predict is BatchedAlgorithm.predict:
        model.algorithm = _Predicting(model.algorithm)  # type: ignore[assignment, arg-type]
    # The members of a soup or an ensemble too.
    for algorithm in [module for module in model.modules() if isinstance(module, Algorithm)]:
        bookkeeping.adopt_average(algorithm)
    # Last, since merged weights count as frozen, and an average leaves those alone.
    adapters.merge(model)


def _as_program(model: TrainedModel, metadata: dict[str, Any]) -> bytes:
    batch = {0: torch.export.Dim.AUTO}  # type: ignore[attr-defined]
    program = torch.export.export(model, (torch.zeros(2, *model.input_shape),), dynamic_shapes=(batch,))
    # Stack traces would put this machine's paths into the file.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    archive = io.BytesIO()
    torch.export.save(program, archive, extra_files={METADATA_FILE: json.dumps(metadata)})
    return archive.getvalue()


class _Predicting(nn.Module):
    def __init__(self, algorithm: BatchedAlgorithm) -> None:
        super().__init__()
        self.predict = algorithm.network if algorithm.average is None else algorithm.average.model
        self.uncertainty_mass = algorithm.uncertainty_mass
