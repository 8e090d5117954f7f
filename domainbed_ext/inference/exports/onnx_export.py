"""Exports a model as ONNX, and checks it with onnxruntime."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from domainbed_ext.inference.exports.check import Example, compare
from domainbed_ext.inference.exports.outputs import FEATURES, Exported
from domainbed_ext.utils import limits

_INPUT = "images"
_OPSET = 18
_ADVICE = "Export it as .pt2."


class _StableLogAddExp(TorchFunctionMode):
    """Replaces `torch.logaddexp` by a form that cannot overflow.

    The exporter writes log(exp(a) + exp(b)), which overflows on the combined evidence of many heads. Its
    `custom_translation_table` has no effect on this operation in torch 2.7.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.logaddexp and not kwargs:
            a, b = args
            return torch.maximum(a, b) + (-(a - b).abs()).exp().log1p()
        return function(*args, **(kwargs or {}))


class _WithStableLogAddExp(nn.Module):
    def __init__(self, model: Exported) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        with _StableLogAddExp():
            return self.model(images)


def convert(model: Exported, metadata: dict[str, Any]) -> bytes:
    """Returns the content of the file. Each value of the metadata is stored in it as JSON."""
    weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    limits.check("The model's size in bytes", weight_bytes, limits.ONNX_BYTES, _ADVICE)
    with _quiet_exporter():
        program = torch.onnx.export(
            _WithStableLogAddExp(model).eval(),
            (torch.zeros(2, *model.input_shape),),
            input_names=[_INPUT],
            output_names=[*metadata["outputs"], *([FEATURES] if "unfamiliar" in metadata["outputs"] else [])],
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    # Stack traces would put the user's paths into the file.
    function_nodes = [node for function in proto.functions for node in function.node]
    for part in (proto.graph, *proto.graph.node, *function_nodes):
        del part.metadata_props[:]
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    return proto.SerializeToString()


def check(content: bytes, examples: Sequence[Example]) -> float:
    """Returns the greatest difference between the file's outputs and the model's, and raises if it is too great."""
    import onnxruntime  # an extra

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(images: Tensor) -> dict[str, Tensor]:
        results = zip(session.get_outputs(), session.run(None, {_INPUT: images.numpy()}), strict=True)
        return {output.name: torch.from_numpy(values) for output, values in results}

    return compare(run, examples, _ADVICE)


def without_features(content: bytes) -> bytes:
    """Returns the content of a file without the output that served to check it."""
    import onnx  # an extra

    proto = onnx.load_from_string(content)
    del proto.graph.output[-1]
    return proto.SerializeToString()


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Silences the exporter's reports about its own internals. `check` finds whatever matters among them."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
