"""Measures how wrong inspect_site's estimate is, and how often its test of shift is, on a sweep's kept models.

Each run's source validation images are its reference. The target's labels serve only to measure the error.
"""

import argparse
from pathlib import Path

import numpy as np
from tabulate import tabulate

from domainbed_ext.api.models import calibrate
from domainbed_ext.inference.loading import load_models
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.inference.scoring import score_split
from domainbed_ext.inference.site import shift
from domainbed_ext.runs.metrics import Predictions
from domainbed_ext.runs.storage.run_folder import SELECTED_MODEL

_SAMPLES = 100
_SAMPLE_SIZE = 50


def false_alarm_rate(features: np.ndarray, domain_of: np.ndarray, from_one_domain: bool) -> float:
    """Returns the share of p-values under 0.05, for samples of source images that are held out of the reference."""
    random = np.random.default_rng(0)
    domain_names = [str(number) for number in range(domain_of.max() + 1)]
    alarms = 0
    for _ in range(_SAMPLES):
        order = random.permutation(len(features))
        candidates = order[domain_of[order] == domain_of[order[0]]] if from_one_domain else order
        held_out = candidates[:_SAMPLE_SIZE]
        rest = np.setdiff1d(order, held_out)
        # The test of shift reads only the features.
        unused_predictions = Predictions(np.zeros(len(rest), int), np.ones((len(rest), 1)))
        reference = shift.make_reference(unused_predictions, features[rest], domain_of[rest], domain_names)
        p_value, _ = shift.compare(reference, features[held_out])
        alarms += p_value < 0.05
    return alarms / _SAMPLES


def measure(run: Path, data_dir: str | None) -> list[object]:
    """Calibrates a run, and returns its row of the table."""
    reference = calibrate(run, data_dir=data_dir).reference
    assert reference is not None
    (model,) = load_models([run])
    splits = RunSplits(model, data_dir)
    sources = {env: score_split(splits, env, with_features=True) for env in splits.envs()}
    target_env = splits.targets[0]
    target = sources.pop(target_env)

    accuracy = target.predictions.correct.mean()
    estimate = shift.estimated_accuracy(reference, shift.entropy(target.predictions.probabilities))
    p_value, _ = shift.compare(reference, target.features[:_SAMPLE_SIZE])
    features = np.concatenate([source.features for source in sources.values()])
    domain_of = np.repeat(np.arange(len(sources)), [len(source.labels) for source in sources.values()])
    alarm_rates = [false_alarm_rate(features, domain_of, from_one_domain) for from_one_domain in (False, True)]
    percentages = [100 * share for share in (accuracy, estimate, reference.accuracy, *alarm_rates)]
    return [model.args.algorithm, splits.names[target_env], *percentages, p_value]


def report_estimates(options: argparse.Namespace) -> None:
    """Prints a row for each kept model of a sweep, and the errors over all of them."""
    rows = sorted(measure(file.parent, options.data_dir) for file in options.sweep.glob(f"*/{SELECTED_MODEL}"))
    headers = ["Method", "Target", "Accuracy", "Estimate", "Source validation", "False alarms, mixed", "Of one source"]
    print(tabulate(rows, [*headers, f"p of {_SAMPLE_SIZE} target images"], "github", floatfmt=[".1f"] * 7 + [".3f"]))
    accuracy, estimate, validation, mixed, of_one = np.array([row[2:7] for row in rows]).T
    for name, guess in (("the estimate", estimate), ("source validation", validation)):
        errors = np.abs(guess - accuracy)
        print(f"Error of {name}: mean {errors.mean():.1f}, worst {errors.max():.1f} points")
    print(f"False alarms: {mixed.mean():.1f}% of mixed samples, {of_one.mean():.1f}% of those of one source")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subcommands = parser.add_subparsers(required=True)
    estimates = subcommands.add_parser("estimates")
    estimates.add_argument("sweep", type=Path)
    estimates.add_argument("--data_dir")
    estimates.set_defaults(run=report_estimates)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
