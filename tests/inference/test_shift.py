"""The statistics behind inspect_site."""

import itertools

import numpy as np
import pytest

from domainbed_ext.inference.site import shift
from domainbed_ext.inference.site.projected_features import DIMENSIONS
from domainbed_ext.runs.metrics import Predictions


def test_the_discrepancy_is_that_of_the_equation():
    points = np.random.default_rng(0).normal(size=(12, 3))
    width = np.mean([np.sum((a - b) ** 2) for a in points for b in points])

    def mean_kernel(pairs):
        return np.mean([np.exp(-np.sum((a - b) ** 2) / width) for a, b in pairs])

    x, y = points[:5], points[5:]
    within = mean_kernel(itertools.permutations(x, 2)) + mean_kernel(itertools.permutations(y, 2))
    expected = within - 2 * mean_kernel(itertools.product(x, y))
    assert shift.discrepancy(shift.gaussian_kernel(points), 5) == pytest.approx(expected, abs=1e-12)


def test_source_images_are_rarely_taken_for_a_shift_and_others_are():
    random = np.random.default_rng(0)
    centres = random.normal(size=(3, DIMENSIONS))

    def p_value(new_domains):
        domain_of = random.integers(2, size=60)
        features = centres[domain_of] + random.normal(size=(60, DIMENSIONS))
        reference = shift.make_reference(
            Predictions(np.zeros(60, int), np.ones((60, 1))), features, domain_of, ["a", "b"]
        )
        return shift.compare(reference, centres[new_domains] + random.normal(size=(20, DIMENSIONS)))

    assert np.mean([p_value(random.integers(2, size=20))[0] < 0.05 for _ in range(100)]) <= 0.1
    of_one = [p_value(np.ones(20, int)) for _ in range(100)]
    assert np.mean([p < 0.05 for p, _ in of_one]) <= 0.1 and {next(iter(distances)) for _, distances in of_one} == {"b"}
    assert p_value(np.full(20, 2))[0] == 0.001


def test_the_estimate_is_the_share_as_sure_as_the_sources_right_answers():
    random = np.random.default_rng(0)
    known, new = (random.dirichlet(np.full(4, spread), 200) for spread in (0.3, 0.6))
    labels = np.where(random.random(200) < 0.8, known.argmax(1), known.argmin(1))
    reference = shift.make_reference(Predictions(labels, known), np.zeros((200, DIMENSIONS)), np.zeros(200, int), ["a"])
    assert shift.confident_share(reference, shift.entropy(known)) == reference.accuracy
    # Garg et al.'s equations 1 and 2, with the negative entropy.
    scores, errors = np.sort((known * np.log(known)).sum(1)), (labels != known.argmax(1)).sum()
    expected = np.mean((new * np.log(new)).sum(1) >= scores[errors - 1 : errors + 1].mean())
    assert shift.confident_share(reference, shift.entropy(new)) == expected < reference.accuracy
