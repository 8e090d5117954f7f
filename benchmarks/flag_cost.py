"""Measures what the flag for unfamiliar images adds to the time of predict, and to the time and size of an ONNX file.

A calibrated run is compared with a copy of its model that has no calibration. The two take turns on one thread of the
CPU. The times are medians of CPU time, and what the flag adds is the median over the turns.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from tabulate import tabulate

import domainbed_ext
from domainbed_ext.runs.storage.model_file import model_path

_SECONDS = 8
_LEAST_TURNS = 5
_BATCH_SIZES = (1, 16)


def compare(plain: Callable[[], object], flagging: Callable[[], object], images: int) -> list[float]:
    """Returns each action's milliseconds for an image, and the percentage that the second adds."""
    plain(), flagging()
    turns: list[list[float]] = []
    while len(turns) < _LEAST_TURNS or np.sum(turns) < _SECONDS:
        seconds = {}
        for action in (plain, flagging) if len(turns) % 2 else (flagging, plain):
            start = time.process_time()
            action()
            seconds[action] = time.process_time() - start
        turns.append([seconds[plain], seconds[flagging]])
    without, with_flag = 1000 * np.array(turns).T / images
    return [np.median(without), np.median(with_flag), 100 * (np.median(with_flag / without) - 1)]


def onnx_rows(files: Sequence[Path], pixels: np.ndarray) -> list[list[object]]:
    """Returns the table's rows for the ONNX files without and with the flag."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"]) for file in files]
    rows: list[list[object]] = []
    for size in _BATCH_SIZES:
        batch = pixels[np.arange(size) % len(pixels)]
        plain, flagging = (partial(session.run, None, {"images": batch}) for session in sessions)
        rows.append([f"ONNX, batches of {size} (ms)", *compare(plain, flagging, size)])
    without, with_flag = (file.stat().st_size / 1e6 for file in files)
    return [*rows, ["ONNX file (MB)", without, with_flag, 100 * (with_flag / without - 1)]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="A calibrated run.")
    parser.add_argument("images", type=Path, help="A folder of JPEG or PNG files.")
    parser.add_argument("--count", type=int, default=32, help="The number of images in each call of predict.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    model = domainbed_ext.load_model(options.run)
    if not model.flags_unfamiliar:
        raise SystemExit(f"{options.run} has no flag. Run calibrate first.")
    paths = sorted(options.images.rglob("*.[jp][pn]g"))[: options.count]

    with tempfile.TemporaryDirectory() as folder:
        runs = [Path(shutil.copy(model_path(options.run), folder)), options.run]
        plain, flagging = (partial(domainbed_ext.predict, run, paths, device="cpu") for run in runs)
        rows: list[list[object]] = [["predict (ms)", *compare(plain, flagging, len(paths))]]
        files = [domainbed_ext.export(run, Path(folder, f"{number}.onnx")) for number, run in enumerate(runs)]
        rows += onnx_rows(files, model.read_images(paths[: max(_BATCH_SIZES)]).numpy())
    print(tabulate(rows, [model.info.backbone, "Without", "With the flag", "Added (%)"], "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
