"""Describes DomainBed's tables, for the runs that no recipe launched: one for each dataset and selection rule."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from domainbed_ext import datasets
from domainbed_ext.reporting import fill_commands, grouping, labels, searches
from domainbed_ext.reporting.load import LeftOut, StoredSweep, column_names
from domainbed_ext.reporting.tables.note import Note, caveat, warning
from domainbed_ext.reporting.tables.protocol import SPLIT_NAMES, describe_data
from domainbed_ext.reporting.tables.spec import RowSpec, SummarySpec, TableSpec
from domainbed_ext.runs.metrics import Metric, get_metric
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import LEAVE_ONE_OUT, ORACLE, RULES, TRAINING_DOMAIN, Rule


@dataclass
class _DataVersion:
    """The runs on one version of a dataset, under one protocol."""

    title: str
    protocol: str
    metric: Metric
    domains: Sequence[str]
    rows: list[list[Run]]
    # The run that was launched last, and the time of that launch.
    latest_run: Run
    launched: float
    # A warning, if the sweep has other versions of the dataset too.
    notes: list[Note] = field(default_factory=list)
    # Whether another version has taken its place on disk, so that no launch would add to its tables.
    is_replaced: bool = False

    def new_spec(self, rule: Rule, qualifier: str = "") -> TableSpec:
        """Returns the description of one of this data's tables, as yet without rows."""
        subject = f"{self.title}, {qualifier}" if qualifier else self.title
        title = f"Dataset: {subject}, model selection method: {rule.name}"
        return TableSpec(title, self.domains, self.protocol, rule, self.metric, notes=list(self.notes))


def describe_tables(sweep: StoredSweep, runs: Sequence[Run]) -> tuple[list[TableSpec], list[LeftOut]]:
    """Returns the descriptions of the tables of some of a sweep's runs, and the runs that repeat another."""
    all_versions, repeats = _data_versions(sweep, runs)
    specs: list[TableSpec | None] = []
    for protocol in SPLIT_NAMES:
        versions = [version for version in all_versions if version.protocol == protocol]
        for rule in RULES:
            specs += [_single_target_spec(version, rule, sweep.folder) for version in versions]
        for version in versions:
            fold_counts = {folds for row in version.rows for run in row for folds in run.folds}
            specs += [_folds_spec(version, folds, sweep.folder) for folds in sorted(fold_counts)]
        specs += [_several_targets_spec(version) for version in versions]
    return [spec for spec in specs if spec], repeats


def _data_versions(sweep: StoredSweep, runs: Sequence[Run]) -> tuple[list[_DataVersion], list[LeftOut]]:
    """Groups runs by protocol, dataset and fingerprint, in DomainBed's order of datasets. Also returns the repeats."""
    launch_times = {job.folder: plan.launched for plan in sweep.plans for job in plan.jobs}
    places = {name: place for place, name in enumerate(datasets.DATASETS)}
    by_dataset = defaultdict(list)
    for run in runs:
        args, domains = run.header.args, tuple(column_names(run))
        if args.test_envs and all(0 <= env < len(domains) for env in args.test_envs):
            by_dataset[run.header.protocol, places.get(args.dataset, len(places)), args.dataset, domains].append(run)

    def launch_time(run: Run) -> float:
        return launch_times.get(run.folder.name, 0)

    by_title, all_repeats = defaultdict(list), []
    for (protocol, place, dataset, domains), dataset_runs in sorted(by_dataset.items()):
        metric = get_metric(sweep.metrics[dataset])
        for same_data in grouping.group_by_data(dataset_runs):
            latest = max(same_data, key=launch_time)
            version = _DataVersion(latest.header.title, protocol, metric, domains, [], latest, launch_time(latest))
            for row in grouping.group_into_rows(same_data):
                distinct_runs, repeats = grouping.separate_repeats(row)
                version.rows.append(distinct_runs)
                all_repeats += repeats
            by_title[protocol, place, version.title].append(version)

    ordered = []
    for _, versions in sorted(by_title.items()):
        versions.sort(key=lambda version: -version.launched)
        if len(versions) > 1:
            _tell_versions_apart(versions)
        ordered += versions
    return ordered, all_repeats


def _tell_versions_apart(versions: Sequence[_DataVersion]) -> None:
    """Adds the fingerprint to the title of each version of a dataset, and a warning. The latest version is first."""
    data_dirs = [version.latest_run.header.args.data_dir for version in versions]
    places = [
        f"{describe_data(version.latest_run)}, in {data_dir}"
        for version, data_dir in zip(versions, data_dirs, strict=True)
    ]
    for version, data_dir in zip(versions, data_dirs, strict=True):
        fingerprint = version.latest_run.header.identity.data
        is_latest = version.launched > versions[1].launched
        version.title += f" [data {fingerprint}, the latest]" if is_latest else f" [data {fingerprint}]"
        version.is_replaced = version.launched < versions[0].launched and data_dir == data_dirs[0]
        version.notes = [warning("runs here saw different data, each with its own table:", places)]


def _single_target_spec(version: _DataVersion, rule: Rule, sweep_dir: Path) -> TableSpec | None:
    """Describes the usual table, in which each domain in turn is the one target."""
    rows = [row for row in version.rows if any(len(run.header.args.test_envs) == 1 and not run.folds for run in row)]
    if not rows:
        return None
    spec, domain_count = version.new_spec(rule), len(version.domains)
    obstacle = _why_rule_cannot_select(version, rows, rule)
    if obstacle:
        spec.notes = [caveat(obstacle)]
        return spec

    trial_seeds = {run.header.args.trial_seed for row in rows for run in row}
    needs_pairs = rule is LEAVE_ONE_OUT
    row_labels, spec.shared_settings = labels.label_rows(rows)
    for label, runs in zip(row_labels, rows, strict=True):
        row = RowSpec(label, runs, range(domain_count))
        if needs_pairs and not _can_hold_out_pairs(runs[0], domain_count):
            row.cannot_fill_because = "holding out two domains leaves it too few sources"
        elif not version.is_replaced and _launch_would_add_to(runs, rows):
            row.fill_commands = [fill_commands.command_for_row(runs, spec, sweep_dir, max(trial_seeds) + 1)]
        spec.rows.append(row)
    spec.trials = len(trial_seeds)
    spec.summary = SummarySpec(f"Averages, model selection method: {rule.name}", (spec.protocol, spec.metric.name))
    # Versions of one dataset are not several datasets, so they stay out of the average.
    spec.summary_column = None if version.notes else version.title
    return spec


def _why_rule_cannot_select(version: _DataVersion, rows: Sequence[Sequence[Run]], rule: Rule) -> str | None:
    """Returns the reason why there is no table under a selection rule, or None if there is one."""
    if rule is ORACLE and version.protocol == "official":
        return "No such table under the official split, where the target's validation images are test images."
    if rule is LEAVE_ONE_OUT and not any(len(run.header.args.test_envs) == 2 for row in rows for run in row):
        need = "This table needs the runs that hold out each pair of domains"
        if any(_can_hold_out_pairs(row[0], len(version.domains)) for row in rows):
            return f"{need}: launch without --single_test_envs."
        return f"{need}, which would leave too few sources."
    return None


def _can_hold_out_pairs(run: Run, domain_count: int) -> bool:
    return domain_count - 2 >= run.header.info.min_sources


def _launch_would_add_to(runs: Sequence[Run], all_rows: Sequence[Sequence[Run]]) -> bool:
    """Says whether a launch without a recipe could give a row the runs that it lacks."""
    # Its jobs start from the backbone's weights, and not from other runs.
    starts_from_runs = any(run.header.args.parents or run.header.args.init_from for run in runs)
    # A launch does not repeat a finished run, whatever its records lack.
    has_unusable_runs = any(run.finished and not run.counts for run in runs)
    is_earlier_search = searches.search_name(runs, all_rows) not in (None, searches.LATEST)
    return not (starts_from_runs or has_unusable_runs or is_earlier_search)


def _folds_spec(version: _DataVersion, folds: int, sweep_dir: Path) -> TableSpec:
    """Describes the table of a cross-validation, in which each domain is held out with the others of its fold."""
    spec = version.new_spec(TRAINING_DOMAIN, f"{folds} folds")
    runs_in_folds = ([run for run in row if folds in run.folds] for row in version.rows)
    rows = [row for row in runs_in_folds if row]
    spec.folds = folds
    spec.trials = 1 + max(run.header.args.trial_seed for row in rows for run in row)
    row_labels, spec.shared_settings = labels.label_rows(rows)
    for label, runs in zip(row_labels, rows, strict=True):
        row = RowSpec(label, runs, range(len(version.domains)))
        if not version.is_replaced and _launch_would_add_to(runs, rows):
            row.fill_commands = [fill_commands.command_for_row(runs, spec, sweep_dir, spec.trials)]
        spec.rows.append(row)
    return spec


def _several_targets_spec(version: _DataVersion) -> TableSpec | None:
    """Describes the table of the runs that hold out several targets at once, with a row for each set of sources."""
    spec = version.new_spec(TRAINING_DOMAIN, "several targets at once")
    spec.ranked = False
    row_labels, spec.shared_settings = labels.label_rows(version.rows)
    for label, runs in zip(row_labels, version.rows, strict=True):
        for targets in _target_sets(runs):
            spec.rows.append(RowSpec(label, runs, targets, together=True))
            spec.rows[-1].name_by_sources(version.domains)
    return spec if spec.rows else None


def _target_sets(runs: Sequence[Run]) -> list[tuple[int, ...]]:
    """Returns the sets of several targets that a row holds out, except the pairs that only serve model selection."""
    held_out = {run.header.identity.test_envs for run in runs if run.single_source or not run.folds}
    for_single_source = {run.header.identity.test_envs for run in runs if run.single_source}
    # Beside runs with one target, pairs are there for leave-one-domain-out selection.
    pairs_serve_selection = any(len(targets) == 1 for targets in held_out)

    target_sets = []
    # In reverse order of their targets, the rows of single sources come in the order of the domains.
    for targets in sorted(held_out, reverse=bool(for_single_source)):
        is_wanted_pair = len(targets) == 2 and (targets in for_single_source or not pairs_serve_selection)
        if len(targets) > 2 or is_wanted_pair:
            target_sets.append(targets)
    return target_sets
