"""Metrics, and selection by them."""

import numpy as np
import pytest
from sklearn import metrics as reference

import domainbed_ext
from domainbed_ext.reporting.collect import build_report
from domainbed_ext.runs import metrics
from tests.support.helpers import ROOT, command, launch, main_tables, records, run_folders


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_the_metrics_are_scikit_learns(seed):
    random = np.random.default_rng(seed)
    labels, probabilities = random.integers(4, size=40), random.dirichlet([0.3] * 6, 40)
    predicted, confidence = probabilities.argmax(1), probabilities.max(1)
    bins = [(confidence > low / 15) & (confidence <= (low + 1) / 15) for low in range(15)]
    assert metrics.score(metrics.Predictions(labels, probabilities)) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(labels, predicted),
            "balanced_accuracy": reference.balanced_accuracy_score(labels, predicted),
            "macro_f1": reference.f1_score(labels, predicted, average="macro"),
            "worst_class_accuracy": min((predicted[labels == label] == label).mean() for label in set(labels)),
            "calibration_error": sum(
                b.mean() * abs((predicted == labels)[b].mean() - confidence[b].mean()) for b in bins if b.any()
            ),
        }
    )


@pytest.mark.parametrize(("name", "best"), [("macro_f1", max), ("calibration_error", min)])
def test_a_metric_selects_and_is_tabulated(name, best, data, tmp_path):
    assert launch(data, tmp_path, test_envs=0, steps=6, checkpoint_freq=1, n_hparams=2) == 0

    def source_validation(record):
        return record[f"env1_out_{name}"] + record[f"env2_out_{name}"]

    selected = [best(records(folder), key=source_validation) for folder in run_folders(tmp_path)]
    # The later sample wins a tie.
    selected.sort(key=lambda record: record["args"]["hparams_seed"], reverse=True)
    winner = best(selected, key=source_validation)
    (table,) = main_tables(tmp_path, metric=name)
    assert table.rows[0].cells[0].mean == pytest.approx(100 * winner[f"env0_in_{name}"])
    assert f"by {metrics.METRICS[name].title}" in table.notes_text
    assert domainbed_ext.collect(tmp_path, metric=name)[name][0] == table.rows[0].cells[0].mean


def test_runs_that_lack_the_metric_are_named():
    sweep = ROOT / "tests/fixtures/v1/sweep"
    assert domainbed_ext.collect(sweep, metric="macro_f1").macro_f1.isna().all()
    flags = {"dataset": "ImageFolder", "algorithm": "ERM", "test_env": 0, "metric": "macro_f1"}
    assert command("list_top_hparams", input_dir=sweep, **flags) == 2
    left_out = build_report(sweep, metric="macro_f1").left_out
    assert len(left_out) == 15 and all("macro_f1" in run.detail for run in left_out)
