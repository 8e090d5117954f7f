"""The command `export`: writes a run's model as one file that loads without this package."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from domainbed_ext.algorithms import Algorithm, BatchedAlgorithm
from domainbed_ext.algorithms.addons import averages
from domainbed_ext.datasets.images import reading
from domainbed_ext.errors import UserError, raise_if_out_of_memory
from domainbed_ext.inference.exports import onnx_export, pt2_export
from domainbed_ext.inference.exports.check import make_examples
from domainbed_ext.inference.exports.outputs import FEATURES, WithAllOutputs
from domainbed_ext.inference.model import TrainedModel, check_finite, load, warn_of_missing_flag
from domainbed_ext.inference.protected import check_replaceable, protected_files
from domainbed_ext.networks.backbones import adapters
from domainbed_ext.runs.formats import versions
from domainbed_ext.runs.storage import outputs
from domainbed_ext.training.checkpoint.snapshot import Snapshot
from domainbed_ext.utils import extras, files, log

_SUFFIXES_OF_OTHER_FORMATS = (
    ".ort", ".tflite", ".pb", ".engine", ".trt",
    ".mlmodel", ".mlpackage", ".safetensors", ".h5", ".pkl", ".pth", ".ts", ".torchscript",
)  # fmt: skip


def export_model(run: Path, output: Path, calibration: Path | None) -> None:
    """Writes the model as ONNX if the output's name ends in .onnx, and otherwise as a `torch.export` program."""
    outputs.check([output], [run])
    check_replaceable(output)
    if output.suffix.lower() in _SUFFIXES_OF_OTHER_FORMATS:
        raise UserError(f"{output.name} would pass for a format that export does not write. Name it .pt2 or .onnx.")
    is_onnx = output.suffix.lower() == ".onnx"
    if is_onnx:
        extras.require("onnx", "Exporting to ONNX")
    exporter = onnx_export if is_onnx else pt2_export
    model = load(run, calibration=calibration).requires_grad_(False)
    outputs.check([output], protected_files([run], [model], calibration))
    exported = WithAllOutputs(model) if is_onnx else model
    warn_of_missing_flag(model)

    # A `predict` may adapt to its input, and the file must hold the trained state.
    snapshot = Snapshot(model.algorithm, model.device)
    check_finite(model(torch.full((2, *model.input_shape), 0.5)))
    snapshot.restore()
    # The file is opened first, so that a path that cannot be written is found before the work.
    with files.atomic_file(output) as file:
        examples = make_examples(exported)
        names = [name for name in examples[0].outputs if name != FEATURES]
        snapshot.restore()
        _strip_for_export(model)
        try:
            content = exporter.convert(exported, metadata(model, names))
            difference = exporter.check(content, examples)
        except UserError:
            raise
        except Exception as error:  # tracing fails with many unrelated types
            raise_if_out_of_memory(error)
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UserError(f"{model.args.algorithm} on {model.info.backbone} cannot be exported: {cause}") from None
        file.write(onnx_export.without_features(content) if FEATURES in examples[0].outputs else content)

    log.info(f"The file gives {', '.join(names)}, within {difference:.1e} of the model's.")
    if "unfamiliar" not in names:
        log.info("It does not flag unfamiliar images. The .onnx file of a calibrated model does.")
    log.info(f"Wrote {output}")


def metadata(model: TrainedModel, output_names: Sequence[str] = ("scores",)) -> dict[str, Any]:
    """Returns what a program needs to know to use the exported model."""
    thresholds = sets = None
    if model.calibration is not None:
        sets = model.calibration.prediction_sets
        coverages = [percent / 100 for percent in range(1, 100)]
        thresholds = {f"{coverage:g}": model.calibration.threshold(coverage) for coverage in coverages}
    return {
        "format_version": versions.EXPORT.version,
        "class_names": model.class_names,
        "input_shape": model.input_shape,
        "algorithm": model.args.algorithm,
        "backbone": model.info.backbone,
        "preprocessing": None if model.preprocessor is None else _describe_preprocessing(model),
        "temperature": model.temperature,
        "uncertainty_measure": model.uncertainty_measure,
        "uncertainty_thresholds": thresholds,
        "error_rate": sets.error_rate if sets and "prediction_set" in output_names else None,
        "outputs": list(output_names),
    }


def _describe_preprocessing(model: TrainedModel) -> dict[str, Any]:
    """Returns the steps from an image file to the model's input."""
    steps = ["depth", "color", "resize", "values"]
    return {
        **reading.describe(model.hparams),
        "resize": "to the input's height and width, whatever its aspect, with Pillow's bilinear filter",
        "values": "float32 in [0, 1], as (batch, channel, height, width); the model normalises them itself",
        "order": ["page_choice", *steps] if model.hparams.get("pages") else steps,
        "normalization_in_the_model": {"mean": model.hparams["pixel_mean"], "std": model.hparams["pixel_std"]},
    }


def _strip_for_export(model: TrainedModel) -> None:
    """Leaves the model with only the weights that predict: averages replace online weights, and adapters are merged."""
    if type(model.algorithm).predict is BatchedAlgorithm.predict:
        model.algorithm = _PredictingNetwork(model.algorithm)  # type: ignore[assignment, arg-type]
    # This reaches the members of a soup or an ensemble too.
    algorithms = [module for module in model.modules() if isinstance(module, Algorithm)]
    for algorithm in algorithms:
        averages.adopt_average(algorithm)
    # Adapters are merged last, because merged weights count as frozen, and an average leaves frozen weights alone.
    adapters.merge(model)


class _PredictingNetwork(nn.Module):
    """Stands in for an algorithm whose `predict` is its network, without the modules that only training uses."""

    def __init__(self, algorithm: BatchedAlgorithm) -> None:
        super().__init__()
        self.predict = algorithm.network if algorithm.average is None else algorithm.average.model
        self.uncertainty_mass = algorithm.uncertainty_mass
