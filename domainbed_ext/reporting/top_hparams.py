"""Which hyperparameter samples won, and how to run them again."""

from dataclasses import replace
from pathlib import Path

from domainbed_ext.datasets.targets import resolve_domain
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.reporting import load
from domainbed_ext.reporting.tables import labels, rows
from domainbed_ext.runs import selection
from domainbed_ext.runs.metrics import ACCURACY, Metric, get_metric
from domainbed_ext.sweeping.planning import plans


def describe(
    sweep_dir: Path, dataset: str, algorithm: str, test_env: str, top: int, metric_name: str = ACCURACY
) -> str:
    metric = get_metric(metric_name)
    runs = [run for run in load.load_runs(sweep_dir, metric_name)[0] if run.counts]
    load.add_launches(runs, plans.load_all(sweep_dir))
    if not runs:
        raise UserError(f"{sweep_dir} holds no finished run with a recorded {metric.title}.")
    for field, wanted in (("dataset", dataset), ("algorithm", algorithm)):
        present = sorted({getattr(run.header.args, field) for run in runs})
        if wanted not in present:
            raise UnknownName(f"{field} among the finished runs", wanted, present)
        runs = [run for run in runs if getattr(run.header.args, field) == wanted]
    groups = [group for same_data in rows.group_by_data(runs) for group in rows.group_into_rows(same_data)]
    several_data = len({group[0].header.identity.data for group in groups}) > 1
    lines, by = [], "" if metric.name == ACCURACY else f", by {metric.title}"
    for label, group in zip(labels.distinguishing_labels(groups)[0], groups, strict=True):
        header, names = group[0].header, load.environments(group[0])
        target = resolve_domain(test_env, header.info.domains if header.info else names, names, dataset)
        for rule in selection.RULES:
            if rule is selection.ORACLE and header.protocol == "official":
                continue
            for trial, choices in selection.rank(rows.without_repeats(group, []), rule, target, metric).items():
                where = f"{header.title}{f' [data {header.identity.data}]' * several_data}, target {names[target]}"
                lines.append(f"{label} on {where}, trial {trial}, {rule.name}{by}:")
                lines += [
                    line for place, choice in enumerate(choices[:top], 1) for line in _choice(place, choice, metric)
                ]
                lines.append("")
    if not lines:
        raise UserError(f"No finished run of {algorithm} on {dataset} holds out domain {test_env} alone.")
    return "\n".join(lines)


def _choice(place: int, choice: selection.Choice, metric: Metric) -> list[str]:
    header = choice.run.header
    again = replace(header.args, output_dir=f"rerun_{choice.run.folder.name[:8]}").command()
    return [
        f"  {place}. sample {header.args.hparams_seed}, step {choice.step:,}: "
        f"validation {metric.text(choice.validation)}, test {metric.text(choice.test)}",
        "     settings: " + ", ".join(f"{name}={value}" for name, value in sorted(header.hparams.items())),
        f"     folder: {choice.run.folder}",
        f"     run again: {again if header.info else again.replace('domainbed_ext.', 'domainbed.', 1)}",
    ]
