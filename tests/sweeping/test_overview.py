"""The plan that a launch prints, and the datasets that it lacks."""

import re
import shutil

import pytest

from domainbed_ext.training.stepper import Stepper
from tests.support import layouts
from tests.support.helpers import TINY, command, launch
from tests.sweeping.support import ERM_RECIPE, launch_recipe


def plan_rows(output):
    """Returns the cells of the plan's rows, by their headings."""
    lines = [re.split(r"\s{2,}", line.strip()) for line in output.splitlines() if re.search(r" [MG]B$|space$", line)]
    # The total has no cells for the backbone and the factors.
    return [dict(zip(lines[0][::-1], cells[::-1], strict=False)) | {"Dataset": cells[0]} for cells in lines[1:]]


def number(cell):
    return float(cell.split()[0].replace(",", "")) * {"MB": 1e6, "GB": 1e9}.get(cell[-2:], 1)


def test_the_plan_of_both_papers_fits_on_a_screen_and_names_every_missing_dataset(tmp_path, said):
    assert command("sweep", "launch", recipe="all", data_dir=tmp_path, output_dir=tmp_path / "sweep") == 2
    output = said()
    *plan, error = output.splitlines()
    assert len(plan) < 24 and max(map(len, plan)) <= 120
    assert "--datasets DigitsDG OfficeHome PACS TerraIncognita VLCS miniDomainNet" in error

    *rows, total = plan_rows(output)
    for heading in ("Jobs", "Images", "Disk space"):
        assert sum(number(row[heading]) for row in rows) == pytest.approx(number(total[heading]), rel=1e-3)
    (vlcs,) = [row for row in rows if row["Dataset"] == "VLCS"]
    assert [vlcs[heading] for heading in ("Settings", "Trials", "Held out", "Jobs")] == ["4", "3", "4", "48"]
    # A ResNet-50 has 94 MB. A job keeps two models, and half of the rows have an average in each.
    assert number(vlcs["Disk space"]) == pytest.approx(48 * 2 * 1.5 * 94.3e6, rel=0.01)


def test_the_plan_says_what_the_launch_then_takes(data, tmp_path, said, monkeypatch):
    images, take_step = [], Stepper.__call__

    def counting_step(stepper, batch, *arguments):
        if type(stepper._algorithm).__name__ != "Ensemble":
            images.append(len(batch.labels))
        return take_step(stepper, batch, *arguments)

    monkeypatch.setattr(Stepper, "__call__", counting_step)
    recipe = f'n_trials = 1\nn_hparams = 2\nsteps = 3\n{ERM_RECIPE}[[rows]]\nalgorithm = "VAUE"\n'
    recipe += '[[rows]]\nensemble_of = "ERM"\n'
    assert launch_recipe(recipe, data, tmp_path) == 0
    (row,) = plan_rows(said())
    assert (row["Jobs"], row["To run"]) == ("5", "5") and number(row["Images"]) == sum(images)
    used = sum(path.stat().st_size for path in (tmp_path / "sweep").rglob("*") if path.is_file())
    assert number(row["Disk space"]) == pytest.approx(used, rel=0.2)

    assert launch_recipe(recipe, data, tmp_path) == 0
    (row,) = plan_rows(said())
    assert (row["Jobs"], row["To run"], row["Images"]) == ("5", "0", "0")


def test_check_costs_the_datasets_that_are_there_and_names_all_the_others(tmp_path, said):
    layouts.build(tmp_path / "data", "VLCS", "domainbed")
    flags = {"datasets": ["PACS", "VLCS", "OfficeHome"], "algorithms": "ERM", "n_trials": 1, "n_hparams": 1}
    flags |= {"test_envs": 0, "steps": 2, "hparams": TINY, "data_dir": tmp_path / "data"}
    assert command("sweep", "check", output_dir=tmp_path / "sweep", **flags) == 2
    output = said()
    assert "ERM on VLCS" in output and "Time:" in output and "--datasets OfficeHome PACS" in output


def test_all_missing_datasets_are_named_where_a_length_in_epochs_needs_them(tmp_path, said):
    layouts.build(tmp_path / "data", "VLCS", "domainbed")
    (tmp_path / "mine.toml").write_text('epochs = 1\nsteps = 2\ntables = [{}]\nrows = [{ algorithm = "ERM" }]')
    flags = {"recipe": tmp_path / "mine.toml", "n_trials": 1, "test_envs": 0, "hparams": TINY}
    flags |= {"data_dir": tmp_path / "data", "output_dir": tmp_path / "sweep"}
    for name, present, launcher in [
        ("check", ["VLCS"], "local"),
        ("check", [], "local"),
        ("launch", ["VLCS"], "dummy"),
    ]:
        named = ["PACS", *present, "OfficeHome"]
        assert command("sweep", name, datasets=named, command_launcher=launcher, **flags) == 2
        output = said()
        assert "--datasets OfficeHome PACS" in output and ("Time:" in output) == bool(present and name == "check")


def test_a_finished_run_whose_records_are_cut_short_is_not_called_done(data, tmp_path, said):
    assert launch(data, tmp_path, test_envs=0) == 0
    (path,) = tmp_path.glob("*/results.jsonl")
    path.write_text(path.read_text().splitlines()[0] + "\n")
    said()
    assert command("sweep", "status", output_dir=tmp_path) == 1
    output = said()
    assert "1 damaged" in output and path.parent.name in output
    assert launch(data, tmp_path, test_envs=0) == 1 and "1 damaged" in said()

    shutil.rmtree(path.parent)
    assert launch(data, tmp_path, test_envs=0) == 0 and command("sweep", "status", output_dir=tmp_path) == 0
