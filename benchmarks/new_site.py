"""Measures what the commands for a new site promise, on a sweep's kept models.

Each model is calibrated on its source validation images. The target's labels serve only to measure.
"""

import argparse
import functools
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from tabulate import tabulate

from domainbed_ext.api.models import calibrate
from domainbed_ext.inference.calibration import Calibration
from domainbed_ext.inference.loading import load_models
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.inference.scoring import ScoredDomain, score_split
from domainbed_ext.inference.site import familiarity, prediction_sets, sample, shift
from domainbed_ext.runs.metrics import Predictions
from domainbed_ext.runs.storage.run_folder import SELECTED_MODEL

_SAMPLES = 400
_LABELS = 100
_ERROR_RATE = 0.05
_SHIFT_SAMPLES = 100
_SHIFT_SAMPLE_SIZE = 50

Figures = dict[str, float]


class Site(NamedTuple):
    """One model's results on its target, and on its source validation images."""

    calibration: Calibration
    target: ScoredDomain
    sources: list[ScoredDomain]

    @property
    def source_features(self) -> np.ndarray:
        return np.concatenate([source.features for source in self.sources])

    @property
    def samples(self) -> list[np.ndarray]:
        return _samples(tuple("/".join(Path(path).parts[-2:]) for path in self.target.paths))


@functools.cache
def _samples(names: tuple[str, ...]) -> list[np.ndarray]:
    """Returns a mask of the images that --to_label draws, for each seed."""
    draws = (sample.draw(sample.random_order(names, np.array(names), seed), _LABELS) for seed in range(_SAMPLES))
    return [np.isin(np.arange(len(names)), positions) for positions in draws]


def intervals(site: Site) -> Figures:
    """Returns how often the interval of a labelled sample holds the accuracy, and what two guesses would have said."""
    target, correct = site.target, site.target.predictions.correct
    groups, none_skipped = np.arange(len(correct)), np.zeros_like(correct)
    _, low, high = np.array([sample.measure(correct & mask, none_skipped, mask, groups) for mask in site.samples]).T
    assert site.calibration.reference is not None
    confident = shift.confident_share(site.calibration.reference, shift.entropy(target.predictions.probabilities))
    least_familiar = site.calibration.unfamiliarity(torch.from_numpy(target.features)).topk(_LABELS).indices.numpy()
    return {
        "Accuracy (%)": 100 * correct.mean(),
        "Interval holds it (%)": 100 * ((low <= correct.mean()) & (correct.mean() <= high)).mean(),
        "Width (points)": 100 * (high - low).mean(),
        "Confident (%)": 100 * confident,
        "Accuracy on the least familiar (%)": 100 * correct[least_familiar].mean(),
    }


def sets(site: Site) -> Figures:
    """Returns the coverage and size of prediction sets, on the images that were not among the labelled ones."""
    target = site.target
    margins = prediction_sets.true_class_margins(target.scores[0].numpy(), target.labels)
    assert site.calibration.familiarity is not None
    _, is_empty_frame = familiarity.judge([site.calibration.familiarity], torch.from_numpy(target.features))
    results = []
    for labelled in site.samples:
        margin = prediction_sets.conformal_quantile(margins[labelled], np.arange(_LABELS), _ERROR_RATE)
        within_margin = prediction_sets.PredictionSets(_ERROR_RATE, margin).members(target.scores[0])
        members = (within_margin | is_empty_frame[:, None]).numpy()
        results.append([members[~labelled, target.labels[~labelled]].mean(), members[~labelled].sum(1).mean()])
    coverage, size = np.array(results).T
    return {
        "Coverage (%)": 100 * coverage.mean(),
        "Its 5th percentile": 100 * np.quantile(coverage, 0.05),
        "Set size": size.mean(),
        "Taken for empty frames (%)": 100 * is_empty_frame.double().mean().item(),
    }


def flag(site: Site) -> Figures:
    """Returns the shares of flagged images, and the model's accuracy on the target with and without them."""
    is_flagged, correct = site.target.unfamiliar, site.target.predictions.correct
    assert is_flagged is not None
    return {
        "Sources flagged (%)": 100 * np.concatenate([source.unfamiliar for source in site.sources]).mean(),
        "Target flagged (%)": 100 * is_flagged.mean(),
        "Accuracy on the flagged (%)": 100 * correct[is_flagged].mean(),
        "On the others (%)": 100 * correct[~is_flagged].mean(),
    }


def unknown_class(site: Site) -> Figures:
    """Returns how well the flag tells a class that was left out from the others, as a mean over all classes.

    The flag on a frozen backbone reads nothing that training changes. So a class is left out by taking it out of the
    validation images that the flag is fitted to. At the sources, none of those counts as its own neighbour.
    """
    target = site.target
    if target.models[0].hparams["train_last_blocks"] != 0:
        raise SystemExit('A class can be left out only on a frozen backbone: "train_last_blocks" must be 0.')
    features, labels = site.source_features, np.concatenate([source.labels for source in site.sources])
    places = {"sources": (features, labels), "target": (target.features, target.labels)}
    results = defaultdict(list)
    for left_out in np.unique(labels):
        known = np.flatnonzero(labels != left_out)
        fitted = familiarity.fit(features[known], known, "")
        for place, (new_features, new_labels) in places.items():
            values, is_unknown = fitted.unfamiliarity(torch.from_numpy(new_features)).numpy(), new_labels == left_out
            results[f"AUROC, {place} (%)"].append(roc_auc_score(is_unknown, values))
            results[f"Known flagged, {place} (%)"].append((values[~is_unknown] > fitted.threshold).mean())
            results[f"Unknown flagged, {place} (%)"].append((values[is_unknown] > fitted.threshold).mean())
    return {name: 100 * float(np.mean(values)) for name, values in results.items()}


def false_alarms(site: Site) -> Figures:
    """Returns the share of p-values of a shift under 0.05, for source images that are held out of the reference."""
    features, names = site.source_features, [source.site for source in site.sources]
    domain_of = np.repeat(np.arange(len(names)), [len(source.labels) for source in site.sources])
    figures = {}
    for title, from_one_domain in (("False alarms, mixed (%)", False), ("Of one source (%)", True)):
        random, alarms = np.random.default_rng(0), 0
        for _ in range(_SHIFT_SAMPLES):
            order = random.permutation(len(features))
            held_out = (order[domain_of[order] == domain_of[order[0]]] if from_one_domain else order)[
                :_SHIFT_SAMPLE_SIZE
            ]
            rest = np.setdiff1d(order, held_out)
            # The test of shift reads only the features.
            unused_predictions = Predictions(np.zeros(len(rest), int), np.ones((len(rest), 1)))
            reference = shift.make_reference(unused_predictions, features[rest], domain_of[rest], names)
            alarms += shift.compare(reference, features[held_out])[0] < 0.05
        figures[title] = 100 * alarms / _SHIFT_SAMPLES
    return figures


_MEASURES = {measure.__name__: measure for measure in (intervals, sets, flag, unknown_class, false_alarms)}


def score_site(run: Path, data_dir: str | None) -> Site:
    """Calibrates a run, and scores its splits."""
    calibration = calibrate(run, data_dir=data_dir)
    (model,) = load_models([run])
    splits = RunSplits(model, data_dir)
    domains = {env: score_split(splits, env) for env in splits.envs()}
    return Site(calibration, domains.pop(splits.targets[0]), list(domains.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="+")
    parser.add_argument(
        "--measure", nargs="+", choices=_MEASURES, default=["intervals", "sets", "flag", "unknown_class"]
    )
    parser.add_argument("--data_dir")
    options = parser.parse_args()
    tables = defaultdict(list)
    for file in (file for sweep in options.sweeps for file in sweep.glob(f"*/{SELECTED_MODEL}")):
        site = score_site(file.parent, options.data_dir)
        model = site.target.models[0]
        row = {"Backbone": model.info.backbone, "Method": model.args.algorithm, "Target": site.target.site}
        for name in options.measure:
            tables[name].append(row | _MEASURES[name](site))
    for name, rows in tables.items():
        print(
            f"\n{name}\n{tabulate(sorted(rows, key=lambda row: list(row.values())), 'keys', 'github', floatfmt='.2f')}"
        )


if __name__ == "__main__":
    main()
