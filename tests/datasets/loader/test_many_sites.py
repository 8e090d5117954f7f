"""Dozens of small sites: a few in each step, and folds of them held out."""

import itertools

import numpy as np
import pytest

import domainbed_ext
from domainbed_ext.datasets.loader import source_sampling
from tests.support.helpers import (
    METHODS,
    TINY,
    assert_resumes_exactly,
    command,
    launch,
    main_tables,
    make_folder,
    open_run,
    records,
    run_folders,
    train,
)


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("sites"), [f"site{n:02}" for n in range(14)], "ab", per_class=3)


@pytest.mark.parametrize(("sources", "count"), [(5, 4), (7, 3), (20, 4), (13, 1)])
def test_a_step_takes_different_sources_each_equally_often_and_keeps_a_head_to_its_group(sources, count):
    random = np.random.default_rng(0)
    taken = np.stack([source_sampling.sample(random, sources, count) for _ in range(6000)])
    assert (np.diff(taken) > 0).all()
    np.testing.assert_allclose(np.bincount(taken.ravel()) / 6000, count / sources, atol=0.025)
    assert all(len(set(group)) <= sources / count + 2 for group in taken.T)
    if sources == 20:
        assert set(map(tuple, taken[:, :2])) == set(itertools.product(range(5), range(5, 10)))


@pytest.mark.parametrize("name", METHODS)
def test_a_steps_batch_and_the_model_do_not_grow_with_the_sites(name, sites, data):
    many, few = (open_run(root, name, domains_per_batch=2) for root in (sites, data))
    (batch,) = many.data.training_batches(many.sources, 0, range(1))
    assert len(batch.labels) == 8 and many.algorithm.state_dict().keys() == few.algorithm.state_dict().keys()


def test_a_run_on_sampled_sites_resumes_and_loads(sites, tmp_path, said):
    assert_resumes_exactly(sites, tmp_path, algorithm="VAUE", hparams={"domains_per_batch": 3})
    assert len(domainbed_ext.load_model(tmp_path / "run").algorithm.classifier.heads) == 3
    assert train(sites, tmp_path / "one", algorithm="CMCL", hparams={"domains_per_batch": 1}) == 2
    assert '"domains_per_batch" of at least 2' in said()


@pytest.mark.parametrize("by_recipe", [False, True])
def test_folds_give_the_mean_and_the_worst_site(by_recipe, sites, tmp_path, said):
    (tmp_path / "mine.toml").write_text('[[tables]]\ndataset = "ImageFolder"\n[[rows]]\nalgorithm = "ERM"')
    flags = {"recipe": tmp_path / "mine.toml" if by_recipe else None, "hparams": TINY | {"domains_per_batch": 2}}
    sweep = tmp_path / "sweep"
    assert launch(sites, sweep, folds=3, steps=1, **flags) == 0
    first_records = [records(run)[0] for run in run_folders(sweep)]
    scores = {env: 100 * record[f"env{env}_in_acc"] for record in first_records for env in record["args"]["test_envs"]}
    assert (
        len(first_records) == 3
        and sum(len(record["args"]["test_envs"]) for record in first_records) == len(scores) == 14
    )
    (table,), worst = main_tables(sweep), min(sorted(scores), key=scores.get)
    assert table.rows[0].cells[-1].mean == pytest.approx(np.mean([*scores.values()]))
    said()
    assert command("collect_results", input_dir=sweep) == 0
    assert f"{scores[worst]:.1f} (site{worst:02})" in (output := said()) and "Avg" in output and "site13 " not in output
    assert domainbed_ext.collect(sweep).query("worst_site").column.tolist() == [f"site{worst:02}"]
    assert launch(sites, sweep, folds=15, **flags) == 2 and "from 2 to the number of domains" in said()
