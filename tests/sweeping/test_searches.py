"""A recipe's searches: grids, a row's own samples, and the controls, halving and derived rows that go with them."""

import itertools
import shlex
import shutil

import pytest

import domainbed_ext
from domainbed_ext.errors import UserError
from domainbed_ext.reporting.collect import build_report
from domainbed_ext.sweeping.planning import grids
from domainbed_ext.training.start.config import RunConfig
from tests.support.helpers import TINY, command, records, run_folders, untimed
from tests.sweeping.support import launch_recipe, plan_of

TABLE = '[[tables]]\ndataset = "PACS"\n'


def planned(text, tmp_path, **options):
    """Returns the resolved settings of each row's jobs, for one target."""
    (tmp_path / "mine.toml").write_text(text)
    plan = plan_of(tmp_path / "mine.toml", **{"n_trials": 1, "test_envs": [0]} | options)
    return {row.label: [RunConfig.of(plan.jobs[job].args) for job in row.jobs] for row in plan.tables[0].rows}


def values(configs, *names):
    return [tuple(config.hparams[name] for name in names) for config in configs]


def test_a_recipes_grid_reaches_the_rows_that_have_its_names_and_a_rows_own_keys_come_first(tmp_path):
    text = """
        search = { lr = [1e-5, 3e-5], mmd_gamma = [0.1, 1] }
        rows = [
            { algorithm = "ERM" },
            { algorithm = "CORAL" },
            { label = "more", algorithm = "ERM", search = { weight_decay = [1e-4, 1e-6] } },
            { label = "other", algorithm = "ERM", search = { lr = [0.1] } },
            { label = "fixed", algorithm = "CORAL", hparams = { lr = 0.5 } },
            { label = "random", algorithm = "ERM", n_hparams = 3 },
            { label = "defaults", algorithm = "ERM", n_hparams = 1 },
            { label = "none", algorithm = "ERM", search = {} },
            { label = "varied", algorithm = "CORAL", vary = { mmd_gamma = [5] } },
        ]
    """
    rows = planned(text + TABLE, tmp_path)
    assert values(rows["ERM"], "lr") == [(1e-5,), (3e-5,)] and values(rows["other"], "lr") == [(0.1,)]
    assert values(rows["CORAL"], "lr", "mmd_gamma") == list(itertools.product([1e-5, 3e-5], [0.1, 1]))
    assert values(rows["more"], "lr", "weight_decay") == list(itertools.product([1e-5, 3e-5], [1e-4, 1e-6]))
    assert values(rows["fixed"], "lr", "mmd_gamma") == [(0.5, 0.1), (0.5, 1)]
    assert [config.args.hparams_seed for config in rows["random"]] == [0, 1, 2]
    assert values(rows["defaults"], "lr") == values(rows["none"], "lr") == [(5e-5,)]
    assert values(rows["varied, mmd_gamma = 5"], "lr", "mmd_gamma") == [(1e-5, 5), (3e-5, 5)]


def test_the_control_of_a_grid_searches_what_it_shares_with_its_method(tmp_path):
    text = """
        rows = [
            { control_for = "VAUE" },
            { algorithm = "VAUE", search = { lr = [1e-5, 3e-5], tau = [0.1, 0.5, 1] } },
            { control_for = "CORAL" },
            { algorithm = "CORAL", search = { mmd_gamma = [0.1, 1] } },
            { control_for = "CMCL" },
            { algorithm = "CMCL", search = { n_c = [2, 6], n_b = [1, 8] } },
        ]
    """
    rows = planned(text + TABLE, tmp_path)
    assert values(rows["ERM matched to VAUE"], "lr", "optimizer") == [(1e-5, "adamw"), (3e-5, "adamw")]
    assert len(rows["ERM matched to CORAL"]) == 1
    assert [config.steps for config in rows["ERM matched to CMCL"]] == [800 * 3, 800 * 7]


@pytest.mark.parametrize("method", ["CORAL", "CMCL", "VAUE", "SAGM"])
def test_the_control_of_a_random_search_has_each_samples_values_and_seed(method, tmp_path):
    text = f'rows = [{{ algorithm = "{method}", n_hparams = 3 }}, {{ control_for = "{method}" }}]\n'
    samples, controls = planned(text + TABLE, tmp_path, n_trials=2).values()
    assert len(set(values(controls, "lr"))) == 5
    for sample, control in zip(samples, controls, strict=True):
        differing = control.setting.values.keys() & sample.setting.differences(control.setting)
        assert differing <= {"steps", "style"}
        assert (control.args.seed, control.steps) == (sample.args.seed, sample.gradient_steps)


def test_vary_takes_booleans_and_text_and_can_have_a_control(tmp_path):
    text = """
        rows = [
            { algorithm = "VAUE", vary = { cross_domain = [true, false], combination = ["average"] } },
            { control_for = "VAUE" },
        ]
    """
    rows = planned(text + TABLE, tmp_path)
    assert values(rows.pop("ERM matched to VAUE"), "optimizer") == [("adamw",)]
    assert {label: values(configs, "cross_domain", "combination") for label, configs in rows.items()} == {
        "VAUE, cross_domain = true": [(True, "dempster")],
        "VAUE, cross_domain = false": [(False, "dempster")],
        "VAUE, combination = average": [(True, "average")],
    }


def test_points_that_train_the_same_run_are_one_sample(tmp_path):
    text = 'search = { averaging = ["none", "ema"], ema_rate = [0.01, 0.1] }\nrows = [{ algorithm = "ERM" }]\n'
    assert len({config.args.hparams for config in planned(text + TABLE, tmp_path)["ERM"]}) == 3


def test_a_grid_counts_towards_the_limit_before_its_points_are_built(tmp_path, monkeypatch):
    steps = list(range(1, 22))
    text = f"search = {{ lr = {steps}, weight_decay = {steps}, batch_size = {steps} }}\n"
    monkeypatch.delattr(grids, "points")
    with pytest.raises(UserError, match="200,000"):
        planned(text + 'rows = [{ control_for = "ERM" }, { algorithm = "ERM" }]\n' + TABLE, tmp_path, n_trials=20)


LR = "search = { lr = [0.1, 0.2] }"


@pytest.mark.parametrize(
    ("top", "row", "options", "names"),
    [
        ("search = { lr_ = [1] }", "", {}, "search lr_"),
        ("", "search = { tau = [1] }", {}, "CORAL tau"),
        ("search = { lr = [0.1, -1] }", "", {}, "search lr -1"),
        ("", 'search = { lr = [0.1, "0.2"] }', {}, "search lr 0.2"),
        ("", "search = { batch_size = [8, 16.5] }", {}, "batch_size 16.5"),
        ("", "search = { lr = [] }", {}, "search lr"),
        ("", "search = { lr = 0.1 }", {}, "search lr"),
        ("", "search = { lr = [1, 1.0] }", {}, "search lr twice"),
        ("", "search = { lr = [2024-05-01] }", {}, "search lr"),
        ("search = [0.1]", "", {}, "search"),
        ("search = { steps = [100, 200] }", "", {}, "search `steps`"),
        ('search = { precision = ["bf16", "fp32"] }', "", {}, "search precision"),
        ('search = { validation = ["mean", "pooled"] }', "", {}, "search validation"),
        (f"search = {{ lr = {list(range(101))}, momentum = {list(range(101))} }}", "", {}, "search 10,000"),
        (f"{LR}\nhparams = {{ lr = 1 }}", "", {}, "search hparams lr"),
        (f"{LR}\nn_hparams = 2", "", {}, "search n_hparams"),
        (f"hparams.{LR}", "", {}, "search hparams"),
        ("", f"{LR}\nvary = {{ lr = [1] }}", {}, "search vary lr"),
        ("", f"{LR}\nn_hparams = 2", {}, "search n_hparams"),
        ("", "n_hparams = 0", {}, "n_hparams"),
        (LR, "", {"hparams": {"lr": 1}}, "search --hparams lr"),
        (LR, "", {"n_hparams": 5}, "search --n_hparams"),
        ("recommend = true", LR, {}, "recommend"),
        ("", f'[[rows]]\ncontrol_for = "CORAL"\n{LR}', {}, "search"),
        ("", '[[rows]]\nensemble_of = "CORAL"\nn_hparams = 2', {}, "n_hparams"),
        ("search = { image_size = [128, 224] }", '[[rows]]\nensemble_of = "CORAL"', {}, "image_size"),
        ('search = { head_init = ["linear_probe", "random"] }', '[[rows]]\nsoup_of = "CORAL"', {}, "head_init"),
        ("", "vary = { freeze_bn = [1] }", {}, "freeze_bn"),
        ("", 'vary = { optimizer = ["adamm"] }', {}, "optimizer adamm"),
        ("", "vary = { lr = 0.1 }", {}, "vary lr"),
        ("", "vary = { lr = [[0.1]] }", {}, "vary lr"),
        ("", 'vary = { split = ["official"] }', {}, "split"),
        ("", 'vary = { compile = ["on", "off"] }', {}, "vary compile"),
    ],
)
def test_a_mistake_in_a_search_is_named_with_its_key(top, row, options, names, tmp_path):
    with pytest.raises(UserError) as raised:
        planned(f'{top}\n{TABLE}[[rows]]\nalgorithm = "CORAL"\n{row}', tmp_path, **options)
    assert all(name in str(raised.value).replace(str(tmp_path), "") for name in ["mine", *names.split()])


def test_a_row_keeps_its_own_search_beside_the_flags(tmp_path):
    text = f'rows = [{{ algorithm = "ERM" }}, {{ algorithm = "CORAL", {LR} }}]\n'
    rows = planned(text + TABLE, tmp_path, n_hparams=3, hparams={"lr": 0.5})
    assert values(rows["ERM"], "lr") == [(0.5,)] * 3 and values(rows["CORAL"], "lr") == [(0.1,), (0.2,)]


def test_what_trains_nothing_searches_only_its_prompt(tmp_path):
    rows = 'rows = [{ algorithm = "ZeroShot" }, { algorithm = "ERM", hparams = { head_init = "text" } }]\n' + TABLE
    grid = 'search = { batch_size = [8, 16], prompt = ["a {}", "the {}"] }\n'
    assert [len(jobs) for jobs in planned(grid + rows, tmp_path).values()] == [2, 4]
    shared = planned('n_hparams = 3\nhparams = { prompt = "a {}" }\n' + rows, tmp_path)
    assert [values(configs, "prompt") for configs in shared.values()] == [[("a {}",)], [("a {}",)] * 3]
    for row, key in [('{ control_for = "ZeroShot" }', "control_for"), ("", "n_hparams")]:
        with pytest.raises(UserError, match=key):
            planned(f'rows = [{{ algorithm = "ZeroShot", n_hparams = {1 if row else 2} }}, {row}]\n{TABLE}', tmp_path)


def test_a_method_that_needs_a_pretrained_backbone_is_left_out_with_the_rows_that_rest_on_it(tmp_path):
    text = (
        'rows = [{ algorithm = "ERM" }, { algorithm = "MIRO" }, { control_for = "MIRO" }, { ensemble_of = "MIRO" }]\n'
    )
    assert [len(jobs) for jobs in planned(text + TABLE, tmp_path).values()] == [1, 1, 1, 1]
    from_scratch = {"hparams": {"backbone": "convnet"}}
    assert [len(jobs) for jobs in planned(text + TABLE, tmp_path, **from_scratch).values()] == [1, 0, 0, 0]
    with pytest.raises(UserError, match="pretrained"):
        planned(text + TABLE, tmp_path, algorithms=["MIRO"], **from_scratch)


def recipe(rates, rows=""):
    return f"""
        n_trials = 1
        steps = 8
        checkpoint_freq = 1
        hparams = {{ head_init = "linear_probe", score_train_splits = false }}
        search = {{ lr = {rates} }}
        tables = [{{ dataset = "ImageFolder" }}]
        rows = [{{ algorithm = "CORAL", search = {{ mmd_gamma = [0.1, 1] }} }}, {{ control_for = "CORAL" }}, {rows}]
    """


RATES = [0.001, 0.03]


@pytest.fixture(scope="module")
def launched(data, tmp_path_factory):
    home = tmp_path_factory.mktemp("grid")
    assert launch_recipe(recipe(RATES), data, home) == 0
    return home


@pytest.fixture
def home(launched, tmp_path):
    return shutil.copytree(launched, tmp_path / "copy")


def current_table(home):
    return build_report(home / "sweep").tables[0]


def best_on_the_sources(home, algorithm, rates):
    """Returns the folder of the run that validates best. The later point wins a tie."""
    ranked = []
    for folder in run_folders(home / "sweep"):
        lines = records(folder)
        lr, gamma = lines[0]["hparams"].get("lr"), lines[0]["hparams"].get("mmd_gamma")
        if lines[0]["args"]["algorithm"] == algorithm and lr in rates:
            score = max(line["env1_out_acc"] + line["env2_out_acc"] for line in lines)
            ranked.append((score, rates.index(lr), gamma, folder))
    return max(ranked)[-1]


def assert_selects_among(home, rates):
    table = current_table(home)
    method, control = table.rows
    assert (method.sample_count, control.sample_count) == (2 * len(rates), len(rates))
    assert method.folders(0) == [best_on_the_sources(home, "CORAL", rates)]
    assert control.folders(0) == [best_on_the_sources(home, "ERM", rates)]
    assert method.control is control and not table.commands


def test_a_grid_that_grows_or_shrinks_reuses_its_runs_and_selects_among_its_own_points(home, data):
    assert_selects_among(home, RATES)
    before = {folder: records(folder) for folder in run_folders(home / "sweep")}
    assert launch_recipe(recipe([0.01, *RATES]), data, home) == 0
    assert_selects_among(home, [0.01, *RATES])
    assert len(build_report(home / "sweep").tables) == 1 and not build_report(home / "sweep").left_out

    winner = current_table(home).rows[0].winners(0)[0].run.header.hparams["lr"]
    others = [rate for rate in [0.01, *RATES] if rate != winner]
    assert launch_recipe(recipe(others), data, home) == 0
    assert_selects_among(home, others)
    assert len(run_folders(home / "sweep")) == 9 and all(records(folder) == old for folder, old in before.items())


def test_a_missing_point_is_said_and_the_tables_command_trains_it(home, data):
    assert launch_recipe(recipe(RATES), data, home) == 0
    for run in current_table(home).rows[0].runs[-1:]:
        shutil.rmtree(run.folder)
    (line,) = current_table(home).commands
    assert command("sweep", *shlex.split(line)[3:], command_launcher="in_process", skip_confirmation=True) == 0
    assert_selects_among(home, RATES)


def test_list_top_hparams_ranks_a_grids_points_together(launched):
    frame = domainbed_ext.list_top_hparams(
        launched / "sweep", dataset="ImageFolder", algorithm="CORAL", test_env=0, top=9
    )
    ranking = frame[frame.selection == frame.selection[0]]
    assert sorted(ranking["sample"]) == [0, 1, 2, 3] and set(ranking.row) == {"CORAL"}
    assert ranking.folder[0] == str(best_on_the_sources(launched, "CORAL", RATES))


def test_soups_ensembles_and_t3a_are_made_from_a_grids_points(home, data):
    derived = '{ soup_of = "CORAL" }, { ensemble_of = "CORAL" }, { adapted_from = "CORAL" }'
    assert launch_recipe(recipe(RATES, derived), data, home) == 0
    method, _, *rows = current_table(home).rows
    assert [row.runs[0].header.lineage.models for row in rows] == [4, 4, 1] and all(row.cells[0] for row in rows)
    assert all(set(row.runs[0].header.args.parents) == {run.folder.name for run in method.runs} for row in rows)
    assert launch_recipe(recipe(RATES[:1], '{ ensemble_of = "CORAL" }'), data, home) == 0
    assert current_table(home).rows[-1].runs[0].header.lineage.models == 2


def test_halving_stops_a_grids_worse_points_but_no_run_that_another_row_needs(launched, data, tmp_path):
    assert launch_recipe(recipe(RATES), data, tmp_path, halving=True) == 0
    method, control = current_table(tmp_path).rows
    assert (len(method.stopped), len(control.stopped)) == (3, 1) and method.control is control
    (survivor,) = method.folders(0)
    assert untimed(survivor) == untimed(launched / "sweep" / survivor.name)

    (dropped,) = control.stopped
    fixed = f'{{ label = "fixed", algorithm = "ERM", hparams = {{ lr = {dropped.header.hparams["lr"]} }} }}'
    assert launch_recipe(recipe(RATES, fixed), data, tmp_path, halving=True) == 0
    table = current_table(tmp_path)
    assert table.rows[-1].folders(0) == [dropped.folder] and not table.commands


def test_halving_refuses_a_grid_whose_points_differ_in_length(tmp_path):
    (tmp_path / "mine.toml").write_text(
        f'rows = [{{ algorithm = "CMCL", search = {{ n_outer = [80, 90] }} }}]\n{TABLE}'
    )
    options = {"data_dir": "data", "halving": True, "command_launcher": "dummy"}
    with pytest.raises(UserError, match="n_outer"):
        domainbed_ext.sweep(tmp_path / "sweep", recipe=tmp_path / "mine.toml", **options)


def test_a_searched_method_is_compared_with_the_control_of_its_random_samples(data, tmp_path):
    text = """
        n_trials = 1
        steps = 2
        tables = [{ dataset = "ImageFolder" }]
        rows = [{ algorithm = "VAUE", n_hparams = 3 }, { control_for = "VAUE" }]
    """
    assert launch_recipe(text, data, tmp_path, hparams=TINY) == 0
    method, control = current_table(tmp_path).rows
    assert method.control is control and len(control.ranked_runs) == 3
