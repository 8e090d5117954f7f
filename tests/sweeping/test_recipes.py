"""The built-in recipes, and those of users."""

import pytest

from domainbed_ext import algorithms
from domainbed_ext.reporting.collect import build_report
from domainbed_ext.sweeping.planning import recipes
from domainbed_ext.training.start.config import RunConfig
from tests.support import layouts
from tests.support.helpers import TINY, command, compile_latex, records, run_folders
from tests.sweeping.support import launch_recipe, plan_of

R18, R50 = "resnet18.tv_in1k", "resnet50.tv_in1k"
ADAMW = {"optimizer": "adamw", "lr": 1e-4}
LAMBDAS = {"lambda_mean": 10, "lambda_cov": 100}
CMCL_PACS = ADAMW | LAMBDAS | {"n_outer": 800, "n_b": 8, "n_c": 6}
CMCL_HOME = ADAMW | LAMBDAS | {"n_outer": 1200, "n_b": 6, "n_c": 2}
CMCL_DIGITS = {"optimizer": "sgd", "lr": 0.05, "momentum": 0.9, "n_outer": 4000, "n_b": 8, "n_c": 6}
CMCL_DIGITS |= {"lambda_mean": 0.001, "lambda_cov": 0.01, "pixel_mean": [0.5] * 3, "pixel_std": [0.5] * 3}
VAUE_SLOW = {"optimizer": "adamw", "lr": 1e-5, "tau": 0.1}
ON_PACS_18 = [("PACS", R18, "official", CMCL_PACS, 12000, 5600)]
VAUE_PACS = [("PACS", backbone, "official", ADAMW | {"tau": 1}, 4000, 4000) for backbone in (R18, R50)]

# For each table: dataset, backbone, split, the method's settings, its steps, and its control's steps.
PAPERS = {
    "cmcl_table1": [("DigitsDG", "convnet", "official", CMCL_DIGITS, 60000, 28000)],
    "cmcl_table2": ON_PACS_18,
    "cmcl_table3": [("PACS", R50, "official", CMCL_PACS, 12000, 5600)],
    "cmcl_table4": [("OfficeHome", R18, "official", CMCL_HOME, 10800, 3600)],
    "cmcl_table5": [("OfficeHome", R50, "domainbed", CMCL_HOME, 10800, 3600)],
    "cmcl_table6": [("miniDomainNet", R18, "official", CMCL_HOME | {"n_outer": 2000}, 18000, 6000)],
    "cmcl_table7": ON_PACS_18,
    "cmcl_table8": ON_PACS_18,
    "cmcl_figure5": ON_PACS_18,
    "vaue_table1": [
        (name, R50, "domainbed", VAUE_SLOW, steps, steps)
        for name, steps in (("OfficeHome", 5000), ("VLCS", 2000), ("TerraIncognita", 5000))
    ],
    "vaue_table2": VAUE_PACS,
    "vaue_table3": VAUE_PACS,
}
VARIANTS = {
    "CMCL w/o L_mean & L_cov": {"lambda_mean": 0, "lambda_cov": 0},
    "CMCL w/o L_mean": {"lambda_mean": 0},
    "CMCL w/o L_cov": {"lambda_cov": 0},
    "CMCL w/o Mean Classifier": {"mean_classifier": False},
    "CMCL w/o EMA": {"ema_rate": 0, "averaging": "none"},
    "CMCL-KL": {"variant": "kl"},
    "E2E-KL": {"variant": "e2e_kl"},
    "VAUE w/o VA": {"visual_alignment": False},
    "VAUE w/o EC": {"combination": "average"},
    "VAUE w/o CD": {"cross_domain": False},
    "VAUE w/o UE": {"ensemble": False},
}


def resolved_rows(plan, table):
    configs = {row.label: RunConfig.checked(plan.jobs[row.jobs[0]].args) for row in table.rows}
    return {label: (config.hparams, config.steps) for label, config in configs.items()}


def test_all_is_the_papers_recipes():
    assert recipes.expand_names(["all"]) == sorted(PAPERS)


@pytest.mark.parametrize("name", PAPERS)
def test_a_recipe_has_the_papers_settings(name):
    plan, method = plan_of(name), name[:4].upper()
    assert len(plan.jobs) == sum(len(table.rows) for table in plan.tables) * 4 * 3
    for table, (dataset, backbone, split, settings, steps, control_steps) in zip(
        plan.tables, PAPERS[name], strict=True
    ):
        rows = resolved_rows(plan, table)
        shared = {"backbone": backbone, "split": split, "validation": "pooled", "freeze_bn": True}
        shared |= {"image_size": 32 if dataset == "DigitsDG" else 224, "data_augmentation": dataset != "DigitsDG"}
        training = {"batch_size": 64, "weight_decay": 5e-4, "ema_rate": 0.001, "ema_warmup": False}
        if method == "CMCL":
            fixed = {"n_a": 1, "head_lr": 1e-5, "head_weight_decay": 5e-4}
        else:
            fixed = {"kl_weight": 0.01, "align_after": [1, 2, 3]}
        assert table.dataset == dataset and all(shared.items() <= hparams.items() for hparams, _ in rows.values())
        assert (training | settings | fixed).items() <= rows[method][0].items() and rows[method][1] == steps
        control, length = rows[f"ERM matched to {method}"]
        matched = training | {key: settings[key] for key in ("optimizer", "lr")}
        assert matched.items() <= control.items() and length == control_steps
        for plain in ("ERM", "CORAL"):
            hparams, length = rows[plain]
            assert (hparams["optimizer"], hparams["ema_rate"], length) == ("adam", 0, 5001)

        for row in table.rows[4:]:
            hparams, length = rows[row.label]
            assert hparams == rows[method][0] | (dict([row.varied]) if row.varied else VARIANTS[row.label])
            assert algorithms.get_algorithm_class(method).gradient_steps(length, hparams) == control_steps
        if name == "cmcl_figure5":
            assert [row.varied for row in table.rows[4:]] == [
                (key, value) for key in LAMBDAS for value in (0.1, 1, 10, 100, 1000)
            ]


def test_weights_tag_keeps_each_tables_architecture():
    plan = plan_of("vaue_table2", weights_tag="a1_in1k")
    assert [resolved_rows(plan, table)["VAUE"][0]["backbone"] for table in plan.tables] == [
        "resnet18.a1_in1k",
        "resnet50.a1_in1k",
    ]
    assert plan.tables[0].departures == ['backbone is "resnet18.a1_in1k", not "resnet18.tv_in1k"']


def test_every_recipe_runs_shortened_to_latex_and_shared_runs_are_trained_once(tmp_path, said):
    data, sweep = tmp_path / "data", tmp_path / "sweep"
    for name in ("PACS", "OfficeHome", "VLCS", "TerraIncognita", "DigitsDG", "miniDomainNet"):
        layouts.build(data, name, "dassl" if "dassl" in layouts.LAYOUTS[name] else "domainbed")
    flags = {
        "output_dir": sweep,
        "steps": 2,
        "n_trials": 1,
        "hparams": TINY | {"batch_size": 2},
        "skip_model_save": True,
    }
    flags |= {"command_launcher": "in_process", "skip_confirmation": True}
    assert command("sweep", "launch", recipe=["all", "pacs_resnet18"], data_dir=data, **flags) == 0
    assert "share their runs" in said()
    assert command("sweep", "launch", recipe="cmcl_table2", data_dir=data, **flags) == 0 and "launch 0 jobs" in said()
    assert command("sweep", "launch", recipe="digits3", data_dir=data / "digits_dg", **flags) == 0
    assert command("sweep", "launch", recipe=["pacs_short", "pacs_cpu"], data_dir=data, **flags) == 0
    assert command("sweep", "launch", recipe="rivals", datasets="DigitsDG", data_dir=data, **flags) == 0
    assert command("sweep", "launch", recipe="demo", **flags) == 0

    all_tables = build_report(sweep).tables
    (summary,) = (table for table in all_tables if table.is_summary)
    assert summary.title.startswith("VAUE, Table") and all(all(row.cells) for row in summary.rows if not row.quoted)
    tables = [table for table in all_tables if table is not summary]
    # These have tests of their own.
    launched = set(recipes.builtin_names()) - {"compare", "digits4", "pacs_dinov2", "pacs_siglip", "pacs_soups"}
    assert len(tables) == sum(len(recipes.load(name).tables) for name in launched)
    assert all(all(row.cells) and not table.commands for table in tables for row in table.rows if not row.quoted)
    identities = {run.header.identity.digest for table in tables for row in table.rows for run in row.runs}
    assert len(run_folders(sweep)) == len(identities)
    for table in tables:
        methods = [row for row in table.rows if row.label in ("CMCL", "VAUE") and not row.quoted]
        # One control cannot serve two methods whose lengths --steps has set apart, or whose optimisers differ.
        shares_a_control = table.title.startswith(("Demo", "PACS, ", "PACS with ResNet-18, 1,000", "Rivals"))
        has_control = [row.against_control is not None for row in methods]
        assert any(has_control) and (shares_a_control or all(has_control))
        if any(row.quoted for row in table.rows):
            assert all(row.against_paper is not None for row in table.rows[3:] if row.runs and row.label[:3] != "ERM")

    (table,) = build_report(sweep, "cmcl_table2").tables
    ours, quoted = (row for row in table.rows if row.label == "CMCL")
    assert [cell.mean for cell in quoted.cells] == [84.55, 80.08, 94.95, 82.86, 85.61]
    assert ours.against_paper == pytest.approx(ours.cells[-1].mean - 85.61)
    said()
    assert command("collect_results", input_dir=sweep, recipe="cmcl_table2") == 0
    output = said()
    for text in (
        "CMCL (quoted)",
        'backbone is "convnet"',
        "the length is 2 steps",
        "1 trial, not 3",
        "not the published data",
    ):
        assert text in output
    assert command("plot", "lambdas", input_dir=sweep, output=tmp_path / "lambdas") == 0
    assert (tmp_path / "lambdas.pdf").read_bytes().startswith(b"%PDF")
    assert command("collect_results", input_dir=sweep, latex=True) == 0
    assert "Overfull" not in compile_latex(sweep / "results.tex")


GOOD = 'n_trials = 1\n[[tables]]\ndataset = "Debug28"\n[[rows]]\nalgorithm = "CMCL"\n[[rows]]\ncontrol_for = "CMCL"\n'


def test_a_users_recipe_as_windows_saves_it(tmp_path):
    (tmp_path / "mine.toml").write_bytes(("\ufeff" + GOOD.replace("\n", "\r\n").replace(" ", "\u00a0")).encode())
    plan = plan_of(str(tmp_path / "mine.toml"))
    assert (plan.recipe, [row.label for row in plan.tables[0].rows], len(plan.jobs)) == (
        "mine",
        ["CMCL", "ERM matched to CMCL"],
        6,
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("n_trials = 1", "n_trial = 1", "Did you mean 'n_trials'"),
        ("n_trials = 1", 'n_trials = "1"', "Expected `int`, got `str` - at `$.n_trials`"),
        ("n_trials = 1", "n_trials = ", "line 1"),
        ("n_trials = 1", "n_trials = 0", "at least 1"),
        ("n_trials = 1", "format_version = 5", "format version 5"),
        ('dataset = "Debug28"', "", "needs --datasets"),
        ("n_trials = 1", "hparams = { lamda_cov = 1 }", "Did you mean 'lambda_cov'"),
        ("n_trials = 1", "n_trials = 1_000_000_000", "the limit is 1,000"),
        (
            'algorithm = "CMCL"',
            'algorithm = "CMCL"\nhparams = { weights = 2024-05-01 }',
            "weights in row 1 cannot be a date",
        ),
        ('"Debug28"', "\u201cDebug28\u201d", "Line 3 has a left double quotation mark"),
        ("n_trials = 1", 'remark = "C:\\Users"', "Windows path"),
        ("n_trials = 1", "```toml", "Markdown's fence"),
        ("n_trials = 1", 'format_version = "1"', "take no quotes"),
        ("n_trials = 1", "shares_seeds = false", "Unknown key in the recipe 'shares_seeds'"),
        ("n_trials = 1", "checkpoints = 2", "`checkpoints` needs"),
        ("n_trials = 1", 'hparams = { split = "Official." }', "Official."),
        ("[[tables]]", "[tables]", "[[tables]] sections"),
        ("Debug28", "Debug29", "Unknown dataset"),
        ('algorithm = "CMCL"', 'algorithm = "CMCL"\nlr = 0.1', "Hyperparameters go under `hparams`"),
        ('algorithm = "CMCL"', 'algorithm = "CMCL"\nhparams = { tau = 1 }', "hyperparameter of CMCL"),
        ('algorithm = "CMCL"', 'algorithm = "CMCL"\nsteps = 0', "at least 1"),
        ('control_for = "CMCL"', 'algorithm = "CMCL"\nvary = { lambda = [1] }', "hyperparameter of CMCL"),
        ('control_for = "CMCL"', 'control_for = "VAUE"', "row in control_for"),
        ('control_for = "CMCL"', 'algorithm = "CMCL"', "two rows are labelled"),
        ('control_for = "CMCL"', 'algorithm = "ERM"\nhparams = { split = "official" }', "one split"),
    ],
)
def test_a_mistake_in_a_recipe_is_named_before_anything_starts(old, new, message, tmp_path, said):
    (tmp_path / "mine.toml").write_text(GOOD.replace(old, new))
    assert command("sweep", "launch", recipe=tmp_path / "mine.toml", output_dir=tmp_path / "sweep") == 2
    output = said()
    assert message in output and "mine" in output and not (tmp_path / "sweep").exists()


def test_a_recipe_can_say_what_the_values_of_a_split_column_mean(data, tmp_path):
    lines = ["path,label,domain,split"]
    for file in sorted(data.glob("*/*/*.png")):
        lines.append(f"{file},{file.parent.name},{file.parts[-3]},{'B' if file.stem == '0' else 'A'}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    recipe = """
        n_trials = 1
        steps = 1
        hparams = { split = "official", split_values = { A = "train", B = "val" } }
        [[tables]]
        dataset = "Manifest"
        [[rows]]
        algorithm = "ERM"
    """
    assert launch_recipe(recipe, tmp_path / "labels.csv", tmp_path) == 0
    (run,) = run_folders(tmp_path / "sweep")
    assert records(run)[0]["hparams"]["split_values"] == {"A": "train", "B": "val"}


def hparams_by_row(plan):
    return {row.label: RunConfig.of(plan.jobs[row.jobs[0]].args).hparams for row in plan.tables[0].rows}


@pytest.mark.parametrize("name", recipes.builtin_names())
def test_a_built_in_recipe_shares_seeds_and_does_not_score_the_training_splits(name):
    recipe = recipes.load(name)
    assert recipe.shares_seeds and recipe.hparams["score_train_splits"] is False


def test_digits4_has_the_rows_and_settings_of_cmcls_first_table(tmp_path):
    for domain in ("mnist", "mnist_m", "svhn", "syn_drawn"):
        (tmp_path / domain).mkdir()
    ours, papers = (plan_of(name, data_dir=str(tmp_path)).tables[0].rows for name in ("digits4", "cmcl_table1"))
    # A benchmark never looks for copies, and has no setting for it.
    expected = [(row.label, row.setting.values | {"find_copies": False}) for row in papers]
    assert [(row.label, row.setting.values) for row in ours] == expected
    assert [row.setting.values["steps"] for row in ours] == [5001, 5001, 28_000, 60_000]


@pytest.mark.parametrize(
    ("flags", "warms_up"),
    [
        ({}, False),
        ({"steps": 200}, True),
        ({"hparams": {"n_outer": 10}}, True),
        ({"steps": 70_000}, False),
        ({"steps": 200, "hparams": {"ema_warmup": False}}, False),
    ],
)
def test_a_shortened_papers_recipe_warms_its_averages_up(flags, warms_up):
    plan = plan_of("cmcl_table1", **flags)
    warmups = {label: hparams["ema_warmup"] for label, hparams in hparams_by_row(plan).items()}
    assert warmups == {"ERM": False, "CORAL": False, "ERM matched to CMCL": warms_up, "CMCL": warms_up}
    assert any("warm-up" in text for text in plan.tables[0].departures) == warms_up
