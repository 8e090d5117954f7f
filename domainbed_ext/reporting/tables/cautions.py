"""Writes the warnings and caveats under a table: whatever in its runs could make its figures mislead."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from domainbed_ext import datasets
from domainbed_ext.datasets.checks import overlap
from domainbed_ext.errors import counted, examples
from domainbed_ext.reporting.grouping import group_by_data
from domainbed_ext.reporting.labels import backbone_of, join_labels
from domainbed_ext.reporting.tables import controls
from domainbed_ext.reporting.tables.note import Note, caveat, warning
from domainbed_ext.reporting.tables.protocol import describe_by_row, describe_range, join_distinct
from domainbed_ext.reporting.tables.table import Row, Table
from domainbed_ext.runs import lineage, older_runs, selection
from domainbed_ext.runs.formats.foreign import UNKNOWN
from domainbed_ext.runs.metrics import ACCURACY, BALANCED_ACCURACY, METRICS
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.storage.states import State

# A run may have failed to train if its source validation accuracy is below this share of the best on the same domains.
# It is above a half, so that it catches chance on two classes.
_FAILED_BELOW = 0.6
_MAX_FAILURES_LISTED = 12


def caution_notes(table: Table, measured: Sequence[Row], quoted_source: str) -> list[Note]:
    """Returns the warnings and the caveats of a table. `measured` has all its rows of runs, hidden ones included."""
    rows = table.rows_with_figures
    runs = [run for row in rows for run in row.ranked_runs]
    notes: list[Note] = []
    if rows:
        notes += _on_backbones_and_precision(rows)
        notes += _on_edited_code(rows)
        notes += _on_the_data(runs)
        notes += _on_older_defaults(runs)
        notes += _on_the_splits(runs)
        notes += _on_the_targets(runs)
        notes += _on_starting_models(rows)
        notes += _on_small_domains(runs)
        notes += _on_failed_training(table, measured)
        notes += _on_halving(rows)
        notes += _on_the_methods(rows)
        notes += _on_foreign_runs(runs)
        notes += _on_other_test_images(rows)
    if any(row.quoted for row in table.rows):
        text = f"Rows marked (quoted) are {quoted_source} figures. They were not run here, and are not ranked."
        notes.append(caveat(text))
    notes += _on_missing_controls(rows, measured)
    notes += _on_what_is_missing(table)
    return list(dict.fromkeys(notes))


def _on_backbones_and_precision(rows: Sequence[Row]) -> Iterator[Note]:
    """Warns if the runs differ in their backbone or in their precision."""
    if len({backbone_of(run) for row in rows for run in row.ranked_runs}) > 1:
        yield warning("the rows have different backbones, so they do not compare the methods alone.")

    precisions = {row: {run.header.info.precision for run in row.ranked_runs} - {UNKNOWN} for row in rows}
    mixed = [row for row in rows if len(precisions[row]) > 1]
    if mixed:
        yield warning(f"the runs of {_name_rows(mixed, rows)} were not all in the same precision.")
    elif len(set().union(*precisions.values())) > 1:
        by_row = describe_by_row(rows, lambda run: run.header.info.precision)
        yield warning(f"the rows were not all in the same precision: {by_row}.")


def _on_edited_code(rows: Sequence[Row]) -> Iterator[Note]:
    """Warns if a plugin was edited between a row's runs, or has been since."""
    edited_between_runs = []
    for row in rows:
        codes = [run.header.plugin_code for run in row.ranked_runs]
        if any(code.edits_since(other) for code, other in itertools.pairwise(codes)):
            edited_between_runs.append(row)
        outdated = [run for run in row.ranked_runs if run.edits]
        if outdated:
            edits = sorted({name for run in outdated for name in run.edits})
            yield warning(
                f"{len(outdated):,} of the {len(row.ranked_runs):,} runs of {row.label} are of code that has been "
                f"edited since ({examples(edits)}). sweep launch --retrain_edited trains them anew."
            )
    if edited_between_runs:
        yield warning(f"the source of a plugin was edited between the runs of {_name_rows(edited_between_runs, rows)}.")


def _on_the_data(runs: Sequence[Run]) -> Iterator[Note]:
    """Warns if the runs saw different data, or if a benchmark's images or split are not the published ones."""
    dataset_class = datasets.find_dataset_class(runs[0].header.args.dataset)
    # DomainBed's runs record nothing about their data.
    runs = [run for run in runs if not run.header.is_foreign]
    versions = group_by_data(runs)
    if len(versions) > 1:
        items = []
        for same_data in versions:
            folders = examples([run.folder.name for run in same_data], 2)
            items.append(f"{same_data[0].header.identity.data} in {folders}")
        yield warning("the runs saw different data, with these fingerprints:", items)

    if dataset_class is None or not issubclass(dataset_class, datasets.Benchmark):
        return
    for counts in sorted({tuple(run.header.info.counts) for run in runs}):
        differences = dataset_class.count_notes(list(counts))
        if differences:
            yield warning(f"this is not the published data. {' '.join(differences)}")
    official = [run.header.info for run in runs if run.header.protocol == "official"]
    split_differences = {
        text for info in official for text in dataset_class.split_notes(info.counts, info.validation_counts)
    }
    for text in sorted(split_differences):
        yield warning(f"this is not the official split. {text}")


def _on_older_defaults(runs: Sequence[Run]) -> Iterator[Note]:
    """Warns of what an earlier release did by default to the user's own data."""
    faults: Counter[str] = Counter()
    for run in runs:
        former = older_runs.former_overrides(run.header)
        if former and run.header.info.split_passed_over:
            faults["pooled the folders' own split"] += 1
        if former and run.header.protocol != "official":
            faults["did not keep the copies of an image on one side of the split"] += 1
        if former.get("aug_preset"):
            faults["flipped the images and changed their colours"] += 1
    if faults:
        yield warning(
            "some runs had an earlier release's defaults. Launching the sweep again trains anew those that today's "
            "defaults change:",
            [f"{counted(count, 'run')} {fault}" for fault, count in faults.items()],
        )


def _on_the_splits(runs: Sequence[Run]) -> Iterator[Note]:
    """Warns if a split by group left a class on one side."""
    infos = [run.header.info for run in runs]
    lacking: dict[str, set[str]] = {"validation": set(), "training": set()}
    for info in infos:
        for side, classes_by_domain in (("validation", info.not_validated), ("training", info.not_trained)):
            for domain, classes in classes_by_domain.items():
                lacking[side].update(f"{name} in {domain}" for name in classes)
    for side, classes_in_domains in lacking.items():
        if classes_in_domains:
            listed = examples(sorted(classes_in_domains))
            yield warning(f"some classes lie in too few groups to have {side} images: {listed}.")


def _on_the_targets(runs: Sequence[Run]) -> Iterator[Note]:
    """Warns of test images that a source has too, in each target's worst trial, and of classes that no source has."""
    copied_and_tested: dict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
    unseen_classes = defaultdict(set)
    for run in runs:
        info = run.header.info
        if not (info.copied_counts and info.unseen_classes):
            continue
        for target in run.header.args.test_envs:
            name = info.domains[target]
            counts = info.copied_counts[target], info.inner_counts[target] or 0
            copied_and_tested[name] = max(copied_and_tested[name], counts)
            unseen_classes[name].update(info.unseen_classes[target])
    for name, (copied, tested) in copied_and_tested.items():
        for sentence in overlap.describe(name, tested, copied, sorted(unseen_classes[name])):
            yield warning(_uncapitalized(sentence))


def _on_starting_models(rows: Sequence[Row]) -> Iterator[Note]:
    """Says where a row started from a model that had seen its target, and whether those images were scored."""
    for row in rows:
        scored, left_out = set[str](), set[str]()
        for run in row.ranked_runs:
            if run.header.info.init_from:
                targets = left_out if run.header.hparams.get("inherit_split") else scored
                targets.update(run.header.info.init_from.seen_targets)
        start = f"{row.label} started from a model that had trained on"
        if scored:
            yield warning(f"{start} {examples(sorted(scored))}, so there its figure is not that of an unseen domain.")
        if left_out:
            yield caveat(f"{start} {examples(sorted(left_out))}. Only the images that it had not seen are tested.")


def _on_small_domains(runs: Sequence[Run]) -> Iterator[Note]:
    """Warns where a handful of images weighs as much as a whole domain, in the average or in model selection."""
    test_sizes = {}
    for run in runs:
        info = run.header.info
        for target in run.header.args.test_envs:
            size = info.inner_counts[target]
            if size is not None:
                test_sizes[info.domains[target]] = size
    small_targets = selection.outweighed(test_sizes)
    if small_targets:
        yield warning(f"in the average the few test images of {examples(small_targets)} count as a whole domain.")

    # Runs with different targets have different sources. The longest text names the most of them.
    texts = [selection.few_validation_images(run.header) or "" for run in runs]
    if any(texts):
        yield warning(_uncapitalized(max(texts, key=len)))


def _on_failed_training(table: Table, measured: Sequence[Row]) -> Iterator[Note]:
    """Names selected runs that learnt little. A collapsed run with a finite loss counts, and flatters the others."""
    accuracies: dict[tuple[Row, Run], float] = {}
    best_by_targets: dict[tuple[int, ...], float] = defaultdict(float)
    # On imbalanced data, a model that always answers with the commonest class has a high plain accuracy.
    metric = table.metric if table.metric.name == BALANCED_ACCURACY else METRICS[ACCURACY]
    # Hidden rows count towards the best, or hiding the rows that trained well would silence the warning.
    for row in measured:
        # T3A does not train, and its source score is that of adapting to a few validation images.
        if row.saw_target or row.is_untrained:
            continue
        for run in dict.fromkeys(choice.run for target in row.held_out for choice in row.winners(target)):
            _, accuracies[row, run] = selection.select_record(run.header, run.records, metric)
            targets = run.header.identity.test_envs
            best_by_targets[targets] = max(best_by_targets[targets], accuracies[row, run])

    failures, shown = [], table.rows_with_figures
    for (row, run), accuracy in accuracies.items():
        targets, trial = run.header.identity.test_envs, run.header.args.trial_seed
        best = best_by_targets[targets]
        if accuracy < _FAILED_BELOW * best and row in shown:
            names = " and ".join(table.columns[target] for target in targets)
            failures.append(f"{row.label} (target {names}, trial {trial}: {accuracy:.1%} against {best:.1%})")
    if not failures:
        return
    items = failures[:_MAX_FAILURES_LISTED]
    if len(failures) > len(items):
        items.append(f"{len(failures) - len(items):,} more")
    yield warning(
        f"the cells include {counted(len(failures), 'run')} that may have failed to train, with a source validation "
        f"{metric.title} far below the best on the same domains:",
        items,
    )


def _on_halving(rows: Sequence[Row]) -> Iterator[Note]:
    """Says which searches were halved."""
    halved = [row for row in rows if row.stopped]
    launched = [row for row in halved if any(run.state is State.STOPPED for run in row.stopped)]
    replayed = [row for row in halved if row not in launched]
    if launched:
        yield caveat(f"The search was halved: source validation stopped {_count_stopped(launched)} early.")
    if replayed:
        yield caveat(
            "Halving is replayed from the records of the whole search: source validation would have stopped "
            f"{_count_stopped(replayed)} early."
        )


def _count_stopped(rows: Sequence[Row]) -> str:
    return "; ".join(f"{len(row.stopped):,} of {len(row.runs):,} runs of {join_labels([row.label])}" for row in rows)


def _on_the_methods(rows: Sequence[Row]) -> Iterator[Note]:
    """Says where a row is not what its label leads one to expect."""
    without_style, swad_with_selection, uses_swad = [], [], False
    for row in rows:
        headers = [run.header for run in row.ranked_runs]
        if any(header.own_hparams.get("style", "none") != "none" and not header.info.restyled for header in headers):
            without_style.append(row.label)
        if any(header.own_hparams.get("swad_final") is False for header in headers):
            swad_with_selection.append(row.label)
        uses_swad |= any(header.own_hparams.get("averaging") == "swad" for header in headers)
        if row.equals_erm_because:
            yield caveat(f"{row.method_label} equals ERM, because {row.equals_erm_because}.")
        lineages = [header.lineage for header in headers if header.lineage]
        if row.is_derived and not row.saw_target and all(len(origin.parents) == 1 for origin in lineages):
            yield caveat(f"Each model of {row.label} is made from a single run, so nothing is averaged.")
        elif row.algorithm == lineage.ENSEMBLE:
            models = describe_range(origin.models for origin in lineages)
            yield caveat(f"{row.label} takes {models} models for each prediction, and averages their probabilities.")

    if without_style:
        yield caveat(f"The alignment or mixing of styles is off for {join_labels(without_style)}.")
    if uses_swad:
        yield caveat(
            "SWAD averages the window of the paper's Algorithm 1. Its authors' code also takes in up to three earlier "
            "evaluations, counts one twice and can end sooner, so their figures may differ."
        )
    if swad_with_selection:
        labels = join_labels(swad_with_selection)
        yield caveat(f"For {labels} a checkpoint was selected, where SWAD's authors take the last.")


def _on_foreign_runs(runs: Sequence[Run]) -> Iterator[Note]:
    """Says how many runs another program trained, and which of a fork's arguments were ignored."""
    foreign_count = sum(run.header.is_foreign for run in runs)
    if foreign_count:
        yield caveat(f"DomainBed's own train, or a fork's, made {foreign_count:,} of the {len(runs):,} runs.")
    ignored = sorted({name for run in runs for name in run.header.ignored_args})
    if ignored:
        yield caveat(f"Arguments taken for the names of a run or a machine, and not compared: {', '.join(ignored)}.")


def _on_other_test_images(rows: Sequence[Row]) -> Iterator[Note]:
    """Says which images the models were scored on, if those are not their targets' test images."""
    winners = [choice for row in rows for target in row.held_out for choice in row.winners(target)]
    images = join_distinct(choice.tested.description for choice in winners if choice.tested)
    if images:
        yield caveat(f"Each cell's selected model is scored on {images}, in place of its target's test images.")


def _on_missing_controls(rows: Sequence[Row], measured: Sequence[Row]) -> Iterator[Note]:
    """Names the methods that have no control, and the settings in which the nearest ERM row differs from each."""
    unmatched = [row for row in rows if controls.needs_control(row) and not row.against_control]
    labels_by_nearest = defaultdict(list)
    for row in unmatched:
        labels_by_nearest[controls.describe_nearest(row, measured)].append(row.label)
    if unmatched:
        methods = join_labels([row.label for row in unmatched])
        yield caveat(
            f"No finished ERM row has the gradient steps and shared settings of {methods}.",
            [f"For {join_labels(labels)} {nearest}." for nearest, labels in labels_by_nearest.items() if nearest],
        )


def _on_what_is_missing(table: Table) -> Iterator[Note]:
    """Says which rows were not run here, cannot be filled, or are hidden."""
    undecided = [row.label for row in table.rows if row.undecided]
    if undecided:
        yield caveat(
            f"Halving by another rule or metric stopped runs of {join_labels(undecided)} that this table could "
            "select, so those searches give no figure."
        )
    for row in table.rows:
        if row.spec.cannot_fill_because:
            yield caveat(f"{row.label} cannot fill this table: {row.spec.cannot_fill_because}.")
    hidden_count = len(table.row_names) - len(table.rows)
    if hidden_count:
        yield caveat(f"Not shown: {counted(hidden_count, 'further row')}.")


def _name_rows(some: Sequence[Row], all_rows: Sequence[Row]) -> str:
    return "each row" if len(some) == len(all_rows) > 1 else join_labels([row.label for row in some])


def _uncapitalized(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]
