"""What the tests of tables share."""

import shutil

from domainbed_ext.reporting.collect import build_report
from domainbed_ext.sweeping.planning import plans
from domainbed_ext.sweeping.planning.planner import make_plans
from domainbed_ext.sweeping.planning.request import Request
from tests.support.helpers import ROOT, TINY, command, main_tables
from tests.support.written_runs import flat, write_run

QUICK = {"command_launcher": "in_process", "skip_confirmation": True, "skip_model_save": True}


def first_table(sweep):
    return build_report(sweep).tables[0]


def means(row):
    return [cell and round(cell.mean, 6) for cell in row.cells]


def notes(sweep):
    """Returns all notes of a sweep's first table under training-domain validation, as text."""
    return main_tables(sweep)[0].notes_text


def notes_of_kind(table, kind):
    return [note for note in table.notes if note.kind is kind]


def copy_of_results(name, target):
    """Copies the records and plans of a committed sweep, so that a test can write tables beside them."""
    ignored = shutil.ignore_patterns("*.pkl", "*.png", "*.pdf", "*.md", "*.tex")
    return shutil.copytree(ROOT / "results" / name, target / name, ignore=ignored)


def launch_two_rows(home, data, top, row, **flags):
    """Launches two trials of a recipe with ERM and one more row, and returns the sweep's folder."""
    (home / "mine.toml").write_text(
        f'steps = 1\nn_trials = 2\n{top}\n[[tables]]\ndataset = "ImageFolder"\n'
        f'[[rows]]\nalgorithm = "ERM"\n[[rows]]\n{row}'
    )
    flags |= QUICK | {"recipe": home / "mine.toml", "data_dir": data, "hparams": TINY}
    assert command("sweep", "launch", output_dir=home / "sweep", **flags) == 0
    return home / "sweep"


def write_planned_runs(recipe, sweep, accuracy, **options):
    """Plans a recipe on benchmarks, and writes the records of its jobs, which are never trained.

    `accuracy` gives a job's test accuracy from its arguments, or None to leave the job undone.
    """
    (plan,), _ = make_plans(Request.of({"recipe": [str(recipe)], "data_dir": "data", **options}))
    sweep.mkdir(exist_ok=True)
    plans.save(plan, sweep)
    for job in plan.jobs:
        score, args = accuracy(job.args), job.args
        if score is not None and not (sweep / job.folder).exists():
            given = {"dataset": args.dataset, "algorithm": args.algorithm, "trial_seed": args.trial_seed}
            info = {"title": args.dataset, "gradient_steps": 0 if args.algorithm == "ZeroShot" else job.steps}
            run = write_run(sweep, args.test_envs, flat(score, job.steps), info, args.overrides, **given)
            run.rename(sweep / job.folder)
    return sweep
