"""Which draws won, and how to run them again."""

from dataclasses import replace
from pathlib import Path

from domainbed_ext.datasets.index import name_key
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.reporting import notes, rows, selection
from domainbed_ext.reporting.runs import Run, load_runs


def describe(sweep_dir: Path, dataset: str, algorithm: str, test_env: str, top: int) -> str:
    runs = [run for run in load_runs(sweep_dir)[0] if run.problem is None]
    if not runs:
        raise UserError(f"{sweep_dir} holds no finished run.")
    for field, wanted in (("dataset", dataset), ("algorithm", algorithm)):
        present = sorted({getattr(run.header.args, field) for run in runs})
        if wanted not in present:
            raise UnknownName(f"{field} among the finished runs", wanted, present)
        runs = [run for run in runs if getattr(run.header.args, field) == wanted]
    groups = rows.group_into_rows(runs)
    lines = []
    for label, group in zip(notes.distinguishing_labels(groups)[0], groups, strict=True):
        target = _target(group[0], test_env)
        for rule in selection.RULES:
            if rule is selection.ORACLE and group[0].protocol == "official":
                continue
            for trial, choices in selection.rank(group, rule, target).items():
                where = f"{group[0].header.title}, target {group[0].environments[target]}"
                lines.append(f"{label} on {where}, trial {trial}, {rule.name}:")
                lines += [line for place, choice in enumerate(choices[:top], 1) for line in _choice(place, choice)]
                lines.append("")
    if not lines:
        raise UserError(f"No finished run of {algorithm} on {dataset} holds out domain {test_env} alone.")
    return "\n".join(lines)


def _target(run: Run, given: str) -> int:
    for env, short in enumerate(run.environments):
        full = run.header.info.get("domains", run.environments)[env]
        if given == str(env) if given.isdecimal() else name_key(given) in (name_key(short), name_key(full)):
            return env
    raise UnknownName("domain", given, run.environments, f"Or its number, from 0 to {len(run.environments) - 1}.")


def _choice(place: int, choice: selection.Choice) -> list[str]:
    header = choice.run.header
    again = replace(header.args, output_dir=f"rerun_{choice.run.folder.name[:8]}").command()
    return [
        f"  {place}. draw {header.args.hparams_seed}, step {choice.step:,}: "
        f"validation {choice.validation:.1%}, test {choice.test:.1%}",
        "     settings: " + ", ".join(f"{name}={value}" for name, value in sorted(header.hparams.items())),
        f"     folder: {choice.run.folder}",
        f"     run again: {again if header.info else again.replace('domainbed_ext.', 'domainbed.', 1)}",
    ]
