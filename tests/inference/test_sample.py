"""The random sample of a site, and the interval of its accuracy."""

import numpy as np
import pytest
from scipy import stats

from domainbed_ext.inference.site import sample


def mask_of(positions, count):
    return np.isin(np.arange(count), positions)


@pytest.mark.parametrize(("right", "count"), [(0, 20), (67, 100), (100, 100)])
def test_the_interval_of_independent_images_is_the_exact_binomial_one(right, count):
    is_right, in_sample = np.arange(500) < right, np.arange(500) < count
    measured = sample.measure(is_right, np.zeros(500, bool), in_sample, np.arange(500))
    assert measured == pytest.approx((right / count, *stats.binomtest(right, count).proportion_ci()))
    # Five images of each group, which are right or wrong together, tell no more.
    repeated = [np.repeat(values, 5) for values in (is_right, np.zeros(500, bool), in_sample, np.arange(500))]
    assert sample.measure(*repeated) == pytest.approx(measured)


@pytest.mark.parametrize(
    ("sizes", "wrong_groups"),
    [
        ([1] * 1000, 300),
        ([1] * 1000, 5),
        ([5] * 200, 40),
        ([200] + [1] * 400, 1),
        ([30] * 10 + [1] * 700, 10),
        ([5] * 30 + [1] * 700, 30),
        ([60, 3, 3, 3], 1),
    ],
)
def test_the_interval_holds_the_truth_also_where_only_the_large_groups_are_wrong(sizes, wrong_groups):
    groups, random = np.repeat(np.arange(len(sizes)), sizes), np.random.default_rng(0)
    is_right, members = groups >= wrong_groups, sample.random_order(np.arange(len(groups)), groups, 0)
    covered = []
    for _ in range(150):
        chosen = mask_of(sample.draw([members[n] for n in random.permutation(len(members))], 100), len(groups))
        measured = sample.measure(is_right & chosen, np.zeros_like(chosen), chosen, groups)
        covered.append(measured.low <= is_right.mean() <= measured.high)
    assert np.mean(covered) >= 0.93


def test_the_images_of_a_large_group_stand_for_all_of_it():
    groups = np.repeat([0, 1], [80, 20])
    chosen = mask_of(sample.draw(sample.random_order(np.arange(100), groups, 0), 100), 100)
    assert chosen.sum() == 40
    assert sample.measure(chosen & (groups == 1), np.zeros(100, bool), chosen, groups).value == pytest.approx(0.2)


def test_every_image_is_as_likely_to_be_drawn():
    names = np.array([f"{number}.png" for number in range(20)])
    drawn = np.concatenate([sample.draw(sample.random_order(names, names, seed), 5) for seed in range(200)])
    assert stats.chisquare(np.bincount(drawn)).pvalue > 0.01
