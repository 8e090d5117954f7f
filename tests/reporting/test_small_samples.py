"""No verdict comes from a handful of images."""

import json

from domainbed_ext.runs import selection
from domainbed_ext.runs.folder import read_records
from tests.support.helpers import (
    TINY,
    command,
    main_tables,
    make_folder,
    records,
    run_folders,
    train,
)

RECIPE = (
    'steps = 1\nn_trials = 2\n{top}\n[[tables]]\ndataset = "ImageFolder"\n[[rows]]\nalgorithm = "ERM"\n[[rows]]\n{row}'
)


def launch_recipe(home, data, top, row, **flags):
    (home / "mine.toml").write_text(RECIPE.format(top=top, row=row))
    flags |= {"hparams": TINY, "skip_confirmation": True, "command_launcher": "in_process", "keep_models": "none"}
    assert command("sweep", "launch", recipe=home / "mine.toml", data_dir=data, output_dir=home / "sweep", **flags) == 0
    return home / "sweep"


def test_a_tiny_site_is_named_and_does_not_decide_the_recommendation(tmp_path, said):
    data = make_folder(tmp_path / "data", ("a", "b"), per_class=20)
    make_folder(data, ["tiny"], per_class=2)
    sweep = launch_recipe(tmp_path, data, "recommend = true", 'algorithm = "CORAL"')
    assert "few validation images of tiny (1) count as a whole domain" in said()
    for run in run_folders(sweep):
        (record,) = records(run)
        (target,), coral = record["args"]["test_envs"], record["args"]["algorithm"] == "CORAL"
        record[f"env{target}_in_acc"] = float(coral) if target == 2 else 0.9 - 0.1 * coral
        (run / "results.jsonl").write_text(json.dumps(record, sort_keys=True) + "\n")
    (table,) = main_tables(sweep)
    assert table.rows[1].cells[-1].mean > table.rows[0].cells[-1].mean
    assert "tiny (5) are left out of this choice" in table.verdict.text and "To train ERM" in table.verdict.text
    assert "few test images of tiny (5)" in " ".join(table.notes)

    assert train(data, tmp_path / "pooled", hparams={"validation": "pooled"}) == 0
    assert selection.few_validation_images(read_records(tmp_path / "pooled")[0]) is None


def test_with_a_handful_of_images_in_all_nothing_is_recommended(tmp_path):
    data = make_folder(tmp_path / "data", ("a", "b"), per_class=2)
    (table,) = main_tables(launch_recipe(tmp_path, data, "recommend = true", 'algorithm = "CORAL"'))
    assert "too few to recommend" in table.verdict.text and not table.verdict.commands
