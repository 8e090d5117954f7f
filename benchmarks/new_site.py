"""How wrong inspect_site's estimate is, and how often its test of shift is, on a sweep's kept models.

Each run's source validation images are its reference. The target's labels serve only to measure the error.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

from domainbed_ext.datasets.checks import near_duplicates
from domainbed_ext.inference import calibrate, labelled, shift
from domainbed_ext.inference.model import load_tuned
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.runs import folder as run_folder

_SAMPLES, _SAMPLE_SIZE = 100, 50


def false_alarms(features: np.ndarray, domain_of: np.ndarray, of_one_domain: bool) -> float:
    """The share of p-values under 0.05, for source images that are held out of the reference."""
    random, alarms = np.random.default_rng(0), 0
    for _ in range(_SAMPLES):
        order = random.permutation(len(features))
        new = (order[domain_of[order] == domain_of[order[0]]] if of_one_domain else order)[:_SAMPLE_SIZE]
        rest = np.setdiff1d(order, new)
        names = list(map(str, range(domain_of.max() + 1)))
        reference = shift.reference_of(np.ones((len(rest), 1)), 0 * rest, features[rest], domain_of[rest], names)
        alarms += shift.compare(reference, features[new])[0] < 0.05
    return alarms / _SAMPLES


def measure(run: Path, data_dir: str | None) -> list[object]:
    fitted = calibrate.calibrate(run, data_dir=data_dir)
    (model,) = load_tuned([run], None)
    splits = RunSplits(model, data_dir, takes_prefixes=True)
    scored = {env: labelled.score_split(model, splits, env, with_features=True) for env in splits.domains()}
    target, reference = scored.pop(splits.targets[0]), fitted.reference
    assert reference is not None and target.features is not None
    estimate = shift.estimated_accuracy(reference, shift.entropy(target.for_metrics.probabilities))
    features = np.concatenate([own.features for own in scored.values()])
    domain_of = np.repeat(np.arange(len(scored)), [len(own.labels) for own in scored.values()])
    p_value = shift.compare(reference, target.features[:_SAMPLE_SIZE])[0]
    alarms = [false_alarms(features, domain_of, of_one) for of_one in (False, True)]
    shares = target.correct.mean(), estimate, reference.accuracy, *alarms
    return [model.args.algorithm, splits.names[splits.targets[0]], *(100 * share for share in shares), p_value]


def estimates(options: argparse.Namespace) -> None:
    rows = sorted(
        measure(file.parent, options.data_dir) for file in options.sweep.glob(f"*/{run_folder.SELECTED_MODEL}")
    )
    headers = ["Method", "Target", "Accuracy", "Estimate", "Source validation", "False alarms, mixed", "Of one source"]
    print(tabulate(rows, [*headers, f"p of {_SAMPLE_SIZE} target images"], "github", floatfmt=[*[".1f"] * 7, ".3f"]))
    true, estimate, naive, mixed, of_one = np.array([row[2:7] for row in rows]).T
    for name, guess in (("the estimate", estimate), ("source validation", naive)):
        print(f"Error of {name}: mean {np.abs(guess - true).mean():.1f}, worst {np.abs(guess - true).max():.1f} points")
    print(f"False alarms: {mixed.mean():.1f}% of mixed samples, {of_one.mean():.1f}% of those of one source")


def duplicates(options: argparse.Namespace) -> None:
    random = np.random.default_rng(0)
    for count in options.counts:
        images = (random.integers(256, size=(224, 224, 3), dtype=np.uint8) for _ in range(1000))
        started = time.process_time()
        near_duplicates.hashes(images)
        hashed = time.process_time()
        near_duplicates.groups(random.integers(256, size=(count, near_duplicates.BITS // 8), dtype=np.uint8))
        print(
            f"{count:,} hashes: searched in {time.process_time() - hashed:.1f} s; {hashed - started:.2f} ms to hash one"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = parser.add_subparsers(required=True)
    of_sweep, of_hashes = kinds.add_parser("estimates"), kinds.add_parser("duplicates")
    of_sweep.add_argument("sweep", type=Path)
    of_sweep.add_argument("--data_dir")
    of_sweep.set_defaults(run=estimates)
    of_hashes.add_argument("counts", type=int, nargs="+")
    of_hashes.set_defaults(run=duplicates)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
