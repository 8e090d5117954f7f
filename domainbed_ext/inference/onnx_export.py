"""A model as ONNX, checked with onnxruntime."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from domainbed_ext import limits
from domainbed_ext.errors import UserError
from domainbed_ext.inference.model import TrainedModel, combine

INPUT, OUTPUTS = "images", ("scores", "probabilities", "uncertainty")
_OPSET = 18
# Other than the size that is traced.
_CHECKED_BATCH_SIZES = (1, 3)
_TOLERANCE = 1e-3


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
def expected_outputs(model: TrainedModel) -> list[tuple[Tensor, list[Tensor]]]:
    """Batches of random images with shapes at several scales, and what `predict` gives for them."""
    generator, found = torch.Generator().manual_seed(0), []
    for size in _CHECKED_BATCH_SIZES:
        images = torch.rand(size, *model.input_shape, generator=generator)
        if images.ndim == 4:
            coarse = torch.rand(size, images.shape[1], 4, 4, generator=generator)
            images = 0.2 * images + 0.8 * nn.functional.interpolate(coarse, images.shape[2:])
        found.append((images, [model(images), *model.predict(images)]))
    return found


def check(content: bytes, expected: list[tuple[Tensor, list[Tensor]]]) -> float:
    """The greatest difference of a probability."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    session, greatest = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"]), 0.0
    for images, outputs in expected:
        for name, ours, theirs in zip(OUTPUTS, outputs, session.run(None, {INPUT: images.numpy()}), strict=True):
            gap = float(np.abs(ours.numpy() - theirs).max()) if ours.shape == theirs.shape else np.inf
            if not gap <= _TOLERANCE * max(1.0, float(ours.abs().max())):
                raise UserError(
                    f"In onnxruntime the export's {name} differ from the model's by {gap:.3g} in a batch of "
                    f"{len(images)}, so nothing was written. Export it as .pt2."
                )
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
