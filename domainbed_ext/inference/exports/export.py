"""A run as one file that needs no domainbed_ext: ONNX, or a `torch.export` program."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from domainbed_ext.algorithms import Algorithm, BatchedAlgorithm
from domainbed_ext.algorithms.addons import bookkeeping
from domainbed_ext.datasets.images import decoding
from domainbed_ext.errors import UserError, raise_if_out_of_memory
from domainbed_ext.inference import model as trained
from domainbed_ext.inference.exports import onnx_export, pt2_export
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.networks.backbones import adapters
from domainbed_ext.runs import outputs, versions
from domainbed_ext.training.checkpoint.snapshot import Snapshot
from domainbed_ext.utils import extras, files, log

METADATA_FILE = pt2_export.METADATA_FILE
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
    # A predict may adapt to its input, and the file must hold the trained state.
    snapshot = Snapshot(model.algorithm, model.device)
    trained.finite(model(torch.full((2, *model.input_shape), 0.5)))
    snapshot.restore()
    exporter, metadata = onnx_export if as_onnx else pt2_export, _metadata(model)
    # Opened first, so that a path that cannot be written is found before the work.
    with files.atomic_file(output) as file:
        expected = exporter.expected_outputs(model)
        snapshot.restore()
        _keep_what_predicts(model)
        try:
            content = exporter.convert(model, metadata)
            gap = exporter.check(content, expected)
        except UserError:
            raise
        except Exception as error:  # tracing fails with many unrelated types
            raise_if_out_of_memory(error)
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UserError(f"{model.args.algorithm} on {model.info['backbone']} cannot be exported: {cause}") from None
        file.write(content)
    if as_onnx:
        calibrated = "calibrated" if model.calibration else "not calibrated: see the command calibrate"
        log.info(f"In onnxruntime its probabilities are within {gap:.1e} of the model's. They are {calibrated}.")
    else:
        log.info(f"Loaded again, its scores are within {gap:.1e} of the model's.")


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
        "format_version": versions.EXPORT.version,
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


class _Predicting(nn.Module):
    def __init__(self, algorithm: BatchedAlgorithm) -> None:
        super().__init__()
        self.predict = algorithm.network if algorithm.average is None else algorithm.average.model
        self.uncertainty_mass = algorithm.uncertainty_mass
