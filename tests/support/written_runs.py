"""Runs whose records are written by hand, for tests of tables."""

import json


def write_run(sweep, test_envs, accuracies, info=None, hparams=None, done=True, **args):
    """A run of DomainBed's on PACS, or with `info` one of ours. A checkpoint is (out accuracies, in accuracies)."""
    args = {
        "dataset": "PACS",
        "algorithm": "ERM",
        "test_envs": test_envs,
        "steps": len(accuracies),
        "data_dir": "data",
    } | args
    folder = sweep / f"run{len(list(sweep.iterdir())):03d}"
    folder.mkdir()
    header = {"args": args, "hparams": {"lr": 1.0, "split": "domainbed", "resnet18": False} | (hparams or {})}
    if info is not None:
        header["run"] = {
            "format_version": 1,
            "environments": list("ACPS"),
            "backbone": "b",
            "fingerprint": "f",
            "counts": [9] * 4,
            "validation_counts": [2] * 4,
            "domains": list("ACPS"),
            "package_version": "0.1.0",
            "title": "PACS",
            "device": "CPU",
            "min_sources": 1,
            **dict.fromkeys(["steps", "default_steps", "gradient_steps"], len(accuracies)),
        } | info
    lines = []
    for step, (outs, ins) in enumerate(accuracies):
        scores = {
            f"env{env}_{part}_acc": values[env] for part, values in (("out", outs), ("in", ins)) for env in range(4)
        }
        lines.append(json.dumps({"step": step, "loss": 1.0, **scores, **header}, sort_keys=True) + "\n")
    (folder / "results.jsonl").write_text("".join(lines))
    if done:
        (folder / "done").write_text("done")
    return folder


def flat(accuracy, steps=1):
    return [([0.5] * 4, [accuracy] * 4)] * steps


def write_row(sweep, accuracy, steps=1, **options):
    return [write_run(sweep, [env], flat(accuracy, steps), **options) for env in range(4)]
