"""The warnings under a table: whatever in its runs could make its figures mislead."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from domainbed_ext import datasets
from domainbed_ext.datasets.checks import overlap
from domainbed_ext.errors import counted, examples
from domainbed_ext.reporting.tables import labels, rows
from domainbed_ext.reporting.tables.table import Row, Table, with_items
from domainbed_ext.runs import selection
from domainbed_ext.runs.run import Run

WARNING = "Warning:"
# Of the best source validation accuracy on the same domains. Above a half, to catch chance on two classes.
_FAILED_TO_TRAIN = 0.6
_ITEMS_SHOWN = 12


def about(table: Table, shown_rows: Sequence[Row]) -> list[str]:
    runs = [run for row in shown_rows for run in row.shown]
    found = []
    if len({labels.backbone_of(run) for run in runs}) > 1:
        found.append("the rows have different backbones, so they do not compare the methods alone.")
    mixed, edited = [], []
    for row in shown_rows:
        infos = [run.header.info for run in row.shown if run.header.info]
        if len({info.precision for info in infos}) > 1:
            mixed.append(row.label)
        codes = [run.header.plugin_code for run in row.shown]
        if any(code.edits_since(other) for code, other in itertools.pairwise(codes)):
            edited.append(row.label)
        if edits := sorted({name for run in row.shown for name in run.edits}):
            found.append(
                f"{sum(bool(run.edits) for run in row.shown):,} of the {len(row.shown):,} runs of {row.label} are of "
                f"code that has been edited since ({examples(edits)}). sweep launch --retrain_edited trains them anew."
            )

    def named(rows: list[str]) -> str:
        return "each row" if len(rows) == len(shown_rows) > 1 else labels.listed(rows)

    if mixed:
        found.append(f"the runs of {named(mixed)} were not all in the same precision.")
    if edited:
        found.append(f"the source of a plugin was edited between the runs of {named(edited)}.")
    found += _of_the_data(runs) + _of_the_splits(runs) + _of_the_targets(runs) + _of_the_starts(shown_rows)
    found += _of_small_domains(runs) + _of_the_training(table, shown_rows)
    return [f"{WARNING} {text}" for text in found]


def take_notes_away(table: Table) -> list[str]:
    """Leaves the table alone, and returns what its reader must still be told."""
    told = [note.removeprefix(WARNING).strip() for note in table.notes if note.startswith(WARNING)]
    told += [" ".join([text, *commands]) for text, commands in table.closings]
    table.notes, table.bare = [], True
    return [f"{table.title}: {text}" for text in told]


def has_warning(table: Table) -> bool:
    return any(note.startswith(WARNING) for note in table.notes)


def _of_the_data(runs: Sequence[Run]) -> list[str]:
    found = []
    if len(copies := rows.group_by_data(run for run in runs if run.header.info)) > 1:
        seen = [
            f"{copy[0].header.identity.data} in {examples([run.folder.name for run in copy], 2)}" for copy in copies
        ]
        found.append(with_items("the runs saw different data, with these fingerprints:", seen))
    dataset_class = datasets.find_dataset_class(runs[0].header.args.dataset)
    if dataset_class and issubclass(dataset_class, datasets.Benchmark):
        for counts in sorted({tuple(run.header.info.counts) for run in runs if run.header.info}):
            if differences := dataset_class.count_notes(list(counts)):
                found.append(f"this is not the published data. {' '.join(differences)}")
        infos = [run.header.info for run in runs if run.header.info and run.header.protocol == "official"]
        splits = {text for info in infos for text in dataset_class.split_notes(info.counts, info.validation_counts)}
        found += [f"this is not the official split. {text}" for text in sorted(splits)]
    return found


def _of_the_splits(runs: Sequence[Run]) -> list[str]:
    infos, found = [run.header.info for run in runs if run.header.info], []
    if any(info.split_passed_over for info in infos):
        found.append(
            "the folders' own split was pooled and split anew, so copies of one photo may lie on both sides. "
            "--split official keeps it."
        )
    for side, by_run in (
        ("validation", [i.not_validated for i in infos]),
        ("training", [i.not_trained for i in infos]),
    ):
        lacking = {f"{label} in {name}" for own in by_run for name, labels in (own or {}).items() for label in labels}
        if lacking:
            found.append(f"some classes lie in too few groups to have {side} images: {examples(sorted(lacking))}.")
    return found


def _of_the_starts(shown_rows: Sequence[Row]) -> list[str]:
    found = []
    for row in shown_rows:
        parents = [info.init_from for run in row.shown if (info := run.header.info) and info.init_from]
        if seen := sorted({name for parent in parents for name in parent.seen_targets}):
            found.append(
                f"{row.label} started from a model that had trained on {examples(seen)}, so there its figure is not "
                "that of an unseen domain."
            )
    return found


def _of_the_targets(runs: Sequence[Run]) -> list[str]:
    """Trials have other splits, so for each target its worst case."""
    copies: dict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
    unseen = defaultdict(set)
    for run in runs:
        info = run.header.info
        if info and info.inner_counts and info.copied_counts and info.unseen_classes:
            for env in run.header.args.test_envs:
                name = info.domains[env]
                copies[name] = max(copies[name], (info.copied_counts[env], info.inner_counts[env]))
                unseen[name].update(info.unseen_classes[env])
    found = [overlap.describe(name, tested, copied, sorted(unseen[name])) for name, (copied, tested) in copies.items()]
    return [text[0].lower() + text[1:] for texts in found for text in texts]


def _of_small_domains(runs: Sequence[Run]) -> list[str]:
    tested: dict[str, int] = {}
    for run in runs:
        if (info := run.header.info) and info.inner_counts:
            tested |= {info.domains[env]: info.inner_counts[env] for env in run.header.args.test_envs}
    small = selection.outweighed(tested)
    found = [f"in the average the few test images of {examples(small)} count as a whole domain."] * bool(small)
    selecting = max(filter(None, (selection.few_validation_images(run.header) for run in runs)), key=len, default="")
    return found + [selecting[:1].lower() + selecting[1:]] * bool(selecting)


def _of_the_training(table: Table, shown_rows: Sequence[Row]) -> list[str]:
    """A network can collapse with a finite loss. Its run counts, and would make the other rows look good."""
    best: dict[tuple[int, ...], float] = defaultdict(float)
    winners = []
    for row in shown_rows:
        for run in dict.fromkeys(choices[0].run for ranking in row.rankings for choices in ranking.values()):
            accuracy, held_out = selection.select_record(run.header, run.records)[1], run.header.identity.test_envs
            best[held_out] = max(best[held_out], accuracy)
            winners.append((row, run, held_out, accuracy))
    failed = [
        f"{row.label} (target {' and '.join(table.columns[env] for env in held_out)}, "
        f"trial {run.header.args.trial_seed}: {accuracy:.1%} against {best[held_out]:.1%})"
        for row, run, held_out, accuracy in winners
        if accuracy < _FAILED_TO_TRAIN * best[held_out]
    ]
    text = (
        f"the cells include {counted(len(failed), 'run')} that may have failed to train, with a source validation "
        "accuracy far below the best on the same domains:"
    )
    more = [f"{len(failed) - _ITEMS_SHOWN:,} more"] if len(failed) > _ITEMS_SHOWN else []
    return [with_items(text, failed[:_ITEMS_SHOWN] + more)] if failed else []
