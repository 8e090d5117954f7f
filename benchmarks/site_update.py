"""Measures what an update with a few labelled sketches gains on PACS's other sketches, and loses at the old sites.

A quarter of the photos, paintings and cartoons is set aside first. Those images neither train nor select any model, and
the old sites are measured on them. Each seed has its own parent and its own labelled sketches.

    python benchmarks/site_update.py --data_dir DATA --output_dir runs/site_update --also_without
    python benchmarks/site_update.py --data_dir DATA --output_dir runs/site_update --network convnet --algorithms ERM
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import domainbed_ext
from domainbed_ext import datasets
from domainbed_ext.datasets import groups, seen_images
from domainbed_ext.datasets.index import Split
from domainbed_ext.datasets.loader.batches import RunData
from domainbed_ext.training.result import TrainResult
from domainbed_ext.training.speed import feature_cache

_SKETCH = 3
# The parents' settings, which their updates take over.
_NETWORKS: dict[str, dict[str, Any]] = {
    "resnet18": {"steps": 1001, "hparams": {"backbone": "resnet18.tv_in1k", "train_last_blocks": 0}},
    "convnet": {"steps": 501, "hparams": {"backbone": "convnet"}},
}
_HPARAMS = {"batch_size": 16, "score_train_splits": False}


class Pacs:
    """All of PACS, from which sheets are written, and on which models are scored."""

    def __init__(self, data_dir: str, network: str) -> None:
        self._dataset = datasets.PACS(data_dir, [], {"image_size": 32 if network == "convnet" else 224})
        self._domains = self._dataset.index.domains
        random = np.random.default_rng(0)
        self._is_set_aside = [random.random(len(domain)) < 0.25 for domain in self._domains[:_SKETCH]]

    def write_old_sites(self, path: Path) -> Path:
        return self._write(path, {env: np.flatnonzero(~aside) for env, aside in enumerate(self._is_set_aside)})

    def draw_sketches(self, count: int, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).permutation(len(self._domains[_SKETCH]))[:count]

    def write_sketches(self, path: Path, positions: np.ndarray) -> Path:
        return self._write(path, {_SKETCH: positions}, columns=("path", "label"))

    def _write(self, path: Path, chosen: dict[int, np.ndarray], columns: tuple[str, ...] = ()) -> Path:
        rows = []
        for env, positions in chosen.items():
            domain, names = self._domains[env], self._dataset.class_names
            rows += [(domain.file(each).resolve(), names[domain.labels[each]], domain.name) for each in positions]
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            pd.DataFrame(rows, columns=["path", "label", "domain"]).to_csv(path, columns=columns or None, index=False)
        return path

    @torch.no_grad()
    def answers(self, run: TrainResult) -> pd.DataFrame:
        """Returns a row for each sketch and each image that was set aside, and whether the model has seen a copy."""
        model = domainbed_ext.load_model(run)
        nothing = np.zeros(0, int)
        splits = [Split(nothing, nothing, nothing)] * len(self._domains)
        data = RunData(self._dataset, splits, model.hparams, model.device, accepted=True)
        if model.info.cached_prefix:
            feature_cache.serve_to_model(model.algorithm, data, model.info.backbone, model.precision)
        seen = seen_images.recognise(model.seen_images, self._domains, groups.signatures_of(self._dataset))
        is_seen = groups.by_domain(seen.trained | seen.validated, self._domains)
        frames = []
        for env, domain in enumerate(self._domains):
            positions = np.arange(len(domain)) if env == _SKETCH else np.flatnonzero(self._is_set_aside[env])
            scores = torch.cat([model.algorithm.predict(x) for x, _ in data.evaluation_batches(env, positions, 256)])
            labels = domain.labels[positions]
            columns = {"env": env, "position": positions, "label": labels, "seen": is_seen[env][positions]}
            frames.append(pd.DataFrame(columns | {"right": scores.argmax(1).cpu().numpy() == labels}))
        return pd.concat(frames, ignore_index=True)


def compare(before: pd.DataFrame, after: pd.DataFrame, labelled: np.ndarray) -> dict[str, float]:
    """Returns the accuracies and their changes, in points, on the images that neither model has seen."""
    both = before.assign(before=100 * before.right, change=100 * (after.right.astype(int) - before.right))
    is_labelled = (both.env == _SKETCH) & both.position.isin(labelled)
    both = both[~(before.seen | after.seen | is_labelled)]
    old, new = both[both.env != _SKETCH], both[both.env == _SKETCH]
    return {
        "old images": len(old),
        "old before": old.before.mean(),
        "old change": old.change.mean(),
        "worst site": old.groupby("env").change.mean().min(),
        "worst class": old.groupby("label").change.mean().min(),
        "sketch before": new.before.mean(),
        "sketch change": new.change.mean(),
    }


def measure(options: argparse.Namespace) -> Iterator[dict[str, object]]:
    pacs, home, network = Pacs(options.data_dir, options.network), options.output_dir, _NETWORKS[options.network]
    old_sites = pacs.write_old_sites(home / "old_sites.csv")
    for algorithm in options.algorithms:
        for seed in range(options.seeds):
            folder = home / f"{options.network}_{algorithm}_{seed}"
            shared = {"seed": seed, "trial_seed": seed, "keep_models": "best", "test_envs": []}
            settings = network | {"hparams": network["hparams"] | _HPARAMS, "checkpoint_freq": 100}
            parent = domainbed_ext.train(
                dataset="Manifest", data_dir=old_sites, algorithm=algorithm, output_dir=folder, **settings, **shared
            )
            before = pacs.answers(parent)
            for count in (30, 100):
                labelled = pacs.draw_sketches(count, seed)
                sheet = pacs.write_sketches(home / f"sketches_{count}_{seed}.csv", labelled)
                ways: dict[str, dict[str, Any]] = {"with": {}}
                if options.also_without:
                    # VAUE needs two sources, so one site alone is trained with ERM.
                    ways["without"] = {"without_parent_data": True, "algorithm": "ERM"}
                for way, flags in ways.items():
                    output = f"{folder}_{count}_{way}"
                    child = domainbed_ext.train(init_from=parent, data_dir=sheet, output_dir=output, **flags, **shared)
                    row = {"parent": algorithm, "labels": count, "old sources": way, "seed": seed, "step": child.step}
                    yield row | compare(before, pacs.answers(child), labelled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data_dir", required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--network", choices=_NETWORKS, default="resnet18")
    parser.add_argument("--algorithms", nargs="+", default=["ERM", "VAUE"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--also_without", action="store_true", help="Also update without the parent's sources.")
    runs = pd.DataFrame(measure(parser.parse_args()))
    means = runs.drop(columns=["seed", "step"]).groupby(["parent", "labels", "old sources"]).mean()
    print(runs.round(1).to_string(index=False), "", "Means over the seeds:", means.round(1).to_string(), sep="\n")


if __name__ == "__main__":
    main()
