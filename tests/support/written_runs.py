"""Writes the records of runs that were never trained, for the tests of tables."""

import json

DOMAIN_COUNT = 4


def write_run(sweep, test_envs, accuracies, info=None, hparams=None, done=True, **args):
    """Writes a run on PACS, and returns its folder. It is DomainBed's, unless `info` gives fields of our own header.

    `accuracies` has a pair for each checkpoint: the domains' validation accuracies, and their test accuracies.
    """
    steps = len(accuracies)
    default_args = {"dataset": "PACS", "algorithm": "ERM", "test_envs": test_envs, "steps": steps, "data_dir": "data"}
    default_hparams = {"lr": 1.0, "split": "domainbed", "resnet18": False}
    header = {"args": default_args | args, "hparams": default_hparams | (hparams or {})}
    if info is not None:
        header["run"] = _default_info(steps) | info

    lines = []
    for step, (validation, test) in enumerate(accuracies):
        record = {"step": step, "loss": 1.0, **header}
        for env in range(DOMAIN_COUNT):
            record |= {f"env{env}_out_acc": validation[env], f"env{env}_in_acc": test[env]}
        lines.append(json.dumps(record, sort_keys=True) + "\n")

    folder = sweep / f"run{len(list(sweep.iterdir())):03d}"
    folder.mkdir()
    (folder / "results.jsonl").write_text("".join(lines))
    if done:
        (folder / "done").write_text("done")
    return folder


def flat(accuracy, steps=1):
    """Returns checkpoints that all have this test accuracy, and a validation accuracy of a half."""
    return [([0.5] * DOMAIN_COUNT, [accuracy] * DOMAIN_COUNT)] * steps


def write_row(sweep, accuracy, steps=1, **options):
    """Writes a run for each target, all with this test accuracy, and returns their folders."""
    return [write_run(sweep, [env], flat(accuracy, steps), **options) for env in range(DOMAIN_COUNT)]


def _default_info(steps):
    return {
        "format_version": 1,
        "package_version": "0.1.0",
        "title": "PACS",
        "environments": list("ACPS"),
        "domains": list("ACPS"),
        "counts": [9] * DOMAIN_COUNT,
        "validation_counts": [2] * DOMAIN_COUNT,
        "fingerprint": "f",
        "backbone": "b",
        "device": "CPU",
        "min_sources": 1,
        "steps": steps,
        "default_steps": steps,
        "gradient_steps": steps,
    }
