"""A model as ONNX, checked with onnxruntime."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from domainbed_ext.inference.exports import check as export_check
from domainbed_ext.inference.exports.check import Expected
from domainbed_ext.inference.model import TrainedModel, combine
from domainbed_ext.utils import limits

INPUT, OUTPUTS = "images", ("scores", "probabilities", "uncertainty")
_OPSET = 18


class _StableLogAddExp(TorchFunctionMode):
    """The exporter writes log(exp(a) + exp(b)), which overflows on the combined evidence of many heads.

    Its `custom_translation_table` has no effect on this operation in torch 2.7.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.logaddexp and not kwargs:
            a, b = args
            return torch.maximum(a, b) + (-(a - b).abs()).exp().log1p()
        return function(*args, **kwargs or {})


class _WithUncertainty(nn.Module):
    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with _StableLogAddExp():
            scores = self.model(images)
            probabilities, uncertainty = combine([self.model], [scores])
        return scores, probabilities, uncertainty.to(scores.dtype)


def convert(model: TrainedModel, metadata: dict[str, Any]) -> bytes:
    """Each value of `metadata` is stored as JSON."""
    weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    limits.check("The model's size in bytes", weight_bytes, limits.ONNX_BYTES, "Export it as .pt2.")
    with _quiet():
        program = torch.onnx.export(
            _WithUncertainty(model).eval(),
            (torch.zeros(2, *model.input_shape),),
            input_names=[INPUT],
            output_names=list(OUTPUTS),
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    # Stack traces would put this machine's paths into the file.
    for part in (proto.graph, *proto.graph.node, *(node for function in proto.functions for node in function.node)):
        del part.metadata_props[:]
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    return proto.SerializeToString()


@torch.no_grad()
def expected_outputs(model: TrainedModel) -> Expected:
    """Batches of random images, and what `predict` gives for them."""
    return [
        (images, [model(images), *model.predict(images)]) for images in export_check.random_batches(model.input_shape)
    ]


def check(content: bytes, expected: Expected) -> float:
    """The greatest difference of a probability."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    session, greatest = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"]), 0.0
    for images, outputs in expected:
        for name, ours, theirs in zip(OUTPUTS, outputs, session.run(None, {INPUT: images.numpy()}), strict=True):
            what = f"In onnxruntime the export's {name}"
            gap = export_check.checked_gap(ours, torch.from_numpy(theirs), what, "Export it as .pt2.")
            greatest = max(greatest, gap) if name == "probabilities" else greatest
    return greatest


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own internals. What matters of that, the check finds."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in loggers.items():
                logger.setLevel(level)
