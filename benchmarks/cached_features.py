"""Times caching a frozen tower's features, and a job on them, each beside plain torch that does the same work."""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tabulate import tabulate

import domainbed_ext
from domainbed_ext import datasets, networks
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.training import setup
from domainbed_ext.training.speed import devices
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.utils.cache_dir import VARIABLE

_MODEL = "google/siglip-base-patch16-224"
_SOURCES, _BATCH_SIZE, _STEPS = 3, 16, 1001
# These are the settings of the control in the recipe pacs_siglip.
_HPARAMS = {
    "backbone": f"hf:{_MODEL}",
    "train_last_blocks": 0,
    "batch_size": _BATCH_SIZE,
    "optimizer": "adamw",
    "weight_decay": 5e-4,
    "ema_rate": 0.001,
    "score_train_splits": False,
}


def seconds(work: Callable[[], object]) -> float:
    """Returns how long a call takes."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@torch.no_grad()
def plain_features(tower: torch.nn.Module, files: list[Path], dtype: torch.dtype) -> torch.Tensor:
    """Decodes the images and runs the tower, with its weights in `dtype`, in batches of 8."""
    features = []
    for start in range(0, len(files), 8):
        images = [
            np.asarray(Image.open(file).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))
            for file in files[start : start + 8]
        ]
        x = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
        features.append(tower(pixel_values=x.to(dtype)).pooler_output.float())
    return torch.cat(features)


def plain_job(features: torch.Tensor, labels: torch.Tensor) -> None:
    """Trains a linear head and its moving average. Unlike a job, it neither scores nor saves them."""
    head = torch.nn.Linear(features.shape[1], int(labels.max()) + 1)
    average = [weight.detach().clone() for weight in head.parameters()]
    optimizer = torch.optim.AdamW(head.parameters(), 1e-3, weight_decay=5e-4)
    for _ in range(_STEPS):
        batch = torch.randint(len(labels), (_SOURCES * _BATCH_SIZE,))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(head(features[batch]), labels[batch]).backward()
        optimizer.step()
        for mean, weight in zip(average, head.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.001)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", required=True, help="the folder that holds PACS, or a part of it")
    parser.add_argument("--jobs", type=int, default=7, help="the number of jobs whose median is reported")
    options = parser.parse_args()
    cpu = torch.device("cpu")
    precision = devices.native_precisions(cpu)[0]
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32

    with tempfile.TemporaryDirectory() as scratch:
        os.environ[VARIABLE] = scratch
        config = RunConfig.checked(TrainArgs(options.data_dir, "PACS", hparams=json.dumps(_HPARAMS)))
        domains = datasets.PACS.build_index(options.data_dir, config.hparams).domains
        files = [domain.file(position) for domain in domains for position in range(len(domain))]
        labels = torch.from_numpy(np.concatenate([domain.labels for domain in domains])).long()

        # Neither side's time includes loading the weights.
        tower = transformers.SiglipVisionModel.from_pretrained(_MODEL, dtype=dtype).eval()
        networks.Featurizer((3, 224, 224), config.hparams)
        our_caching = seconds(lambda: setup.prepare(config, cpu).open())
        started = time.perf_counter()
        features = plain_features(tower, files, dtype)
        plain_caching = time.perf_counter() - started

        def our_job() -> None:
            domainbed_ext.train(
                dataset="PACS",
                data_dir=options.data_dir,
                hparams=_HPARAMS,
                steps=_STEPS,
                keep_models="none",
                device="cpu",
                output_dir=tempfile.mkdtemp(dir=scratch),
            )

        # The two take turns. The first of each is left out, since a worker's first job also imports and loads.
        pairs = [(seconds(our_job), seconds(lambda: plain_job(features, labels))) for _ in range(options.jobs + 1)]
        our_seconds, plain_seconds = map(statistics.median, zip(*pairs[1:], strict=True))

    rows = [
        [f"Caching {len(files):,} images' features", our_caching, plain_caching, our_caching / plain_caching],
        [f"A job of {_STEPS:,} steps on them", our_seconds, plain_seconds, our_seconds / plain_seconds],
    ]
    print(f"{_MODEL}, {precision}, torch {torch.__version__}, threads: {torch.get_num_threads()}\n")
    print(tabulate(rows, ["", "Ours (s)", "Plain torch (s)", "Ratio"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
