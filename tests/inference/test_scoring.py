"""Every command scores images as training does, also for a `predict` that depends on its batch or adapts."""

import numpy as np
import pytest
import torch

import domainbed_ext
from domainbed_ext.algorithms import ERM, register_algorithm
from domainbed_ext.api.models import predict
from domainbed_ext.api.site import evaluate
from domainbed_ext.datasets.listing import list_images
from domainbed_ext.inference import scoring
from domainbed_ext.inference.loading import load_models
from domainbed_ext.inference.model import scores_and_features
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.training.speed import optimize
from tests.support.helpers import make_folder, records, train


class CentredOnItsBatch(ERM):
    """Subtracts the batch's mean score, which removes the signal from a batch of one class."""

    def predict(self, x):
        scores = self.network(x)
        return scores - scores.mean(0)


class Drifting(ERM):
    """Favours the first class more with every batch that it sees."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.register_buffer("drift", torch.zeros(3))

    def predict(self, x):
        self.drift[0] += 0.5
        return self.network(x) + self.drift


def test_a_predict_that_depends_on_its_batch_scores_the_same_on_a_folder(tmp_path, own_registries, monkeypatch):
    monkeypatch.setattr(optimize, "evaluation_batch_size", lambda *_: 20)
    data, run = make_folder(tmp_path / "data", per_class=20), tmp_path / "run"
    name = register_algorithm(CentredOnItsBatch).__name__
    assert train(data, run, algorithm=name, steps=30, checkpoint_freq=30) == 0

    on_test_split = evaluate(run)["art (target)"]["accuracy"]
    on_folder = evaluate(run, data / "art")["art"]["accuracy"]
    answers = predict(run, data / "art")
    labels = answers.path.str.split("/").str[-2]
    assert on_test_split > 0.95 and on_folder == pytest.approx(on_test_split, abs=0.05)
    assert (answers["class"] == labels).mean() == on_folder

    # In the folder's own order, each batch holds one class.
    model = domainbed_ext.load_model(run)
    sorted_batches = model.read_images(answers.path).split(20)
    in_folder_order = torch.cat([model(batch).argmax(1) for batch in sorted_batches])
    assert (in_folder_order == torch.arange(60) // 20).float().mean() < 0.6


def test_a_predict_that_adapts_meets_each_domain_in_its_trained_state(data, tmp_path, own_registries):
    assert train(data, tmp_path, algorithm=register_algorithm(Drifting).__name__, steps=1) == 0
    assert evaluate(tmp_path, data)["sketch"] == evaluate(tmp_path, data / "sketch")["sketch"]
    recorded = records(tmp_path)[0]["env2_out_calibration_error"]
    assert evaluate(tmp_path)["sketch (source validation)"]["calibration_error"] == pytest.approx(recorded, abs=1e-6)


def test_scores_features_and_labels_stay_together_through_the_shuffle(runs, data):
    models = load_models([runs / "ERM"])
    index = list_images(data / "art", class_names=models[0].class_names).index
    (domain,) = scoring.score_index(models, index, ScoringOptions(), {}, with_features=True).values()
    with torch.no_grad():
        expected = scores_and_features(models[0], models[0].read_images(domain.paths), with_features=True)
    assert [models[0].class_names[label] for label in domain.labels] == [path.split("/")[-2] for path in domain.paths]
    np.testing.assert_allclose(domain.scores[0], expected.scores, atol=1e-5)
    np.testing.assert_allclose(domain.features, expected.features, atol=1e-5)
