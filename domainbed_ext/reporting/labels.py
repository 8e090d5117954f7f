"""Makes the labels that tell a table's rows apart."""

from collections.abc import Sequence

from domainbed_ext.errors import counted
from domainbed_ext.reporting import searches
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.identity import ARGUMENTS, as_text
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.settings import SMALL_NETWORK_SIDES

_GIVEN_BY_THE_NOTES = frozenset({"split", "backbone", "freeze_bn", "steps"})
_WITHOUT_BATCH_NORM = (*SMALL_NETWORK_SIDES, "dinov2")


def join_labels(labels: Sequence[str]) -> str:
    """Joins rows' labels for a sentence. All are put in quotes if one of them would read as several."""
    is_ambiguous = any("," in label or (" and " in label and len(labels) > 1) for label in labels)
    return ", ".join(f'"{label}"' if is_ambiguous else label for label in labels)


def backbone_of(run: Run) -> str:
    """Returns a run's backbone, and says if its batch norm is live, which matters as much as its weights do."""
    name = run.header.backbone
    is_live = not run.setting.values.get("freeze_bn", True) and name not in _WITHOUT_BATCH_NORM
    return f"{name} with live batch norm" if is_live else name


def label_rows(all_rows: Sequence[Sequence[Run]]) -> tuple[list[str], list[str]]:
    """Returns a label for each row's runs, and the settings that no label gives because all rows share them."""
    settings_by_row = [notable_settings(runs, all_rows) for runs in all_rows]
    shared = [text for text in settings_by_row[0] if all(text in settings for settings in settings_by_row)]
    labels = []
    for runs, settings in zip(all_rows, settings_by_row, strict=True):
        algorithm = runs[0].setting.algorithm
        differing = ", ".join(text for text in settings if text not in shared)
        labels.append(f"{algorithm} ({differing})" if differing else algorithm)
    return labels, shared


def notable_settings(runs: Sequence[Run], all_rows: Sequence[Sequence[Run]]) -> list[str]:
    """Describes what the user chose for a row, and whatever else tells it from the other rows of its algorithm."""
    first = runs[0]
    setting = first.setting
    same_algorithm = [other for other in all_rows if other[0].setting.algorithm == setting.algorithm]
    backbones_differ = any(backbone_of(other[0]) != backbone_of(first) for other in all_rows)

    differing = {name for other in same_algorithm for name in setting.differences(other[0].setting)}
    differing -= setting.drawn or set()
    chosen = {name for run in runs for name in run.setting.chosen}
    changed_arguments = {name for name in ARGUMENTS if getattr(first.header.args, name) != getattr(TrainArgs, name)}
    searched = {name for run in runs for name in run.setting.drawn or ()}
    fixed_in_another_row = {name for other in same_algorithm for name in other[-1].setting.chosen}

    names = differing.difference(ARGUMENTS) | chosen | changed_arguments | (searched & fixed_in_another_row)
    names -= _GIVEN_BY_THE_NOTES
    if "freeze_bn" in differing and not backbones_differ:
        names.add("freeze_bn")

    texts = []
    for name in sorted(names & setting.values.keys()):
        texts.append(f"{name} searched" if name in searched else f"{name}={as_text(setting.values[name])}")
    search = searches.search_name(runs, all_rows)
    if search:
        texts.append(search)
    # Algorithms have different usual lengths, so the steps are in a label only where one algorithm has several.
    if "steps" in differing and first.steps:
        texts.append(counted(first.steps, "step"))
    if backbones_differ:
        texts.append(backbone_of(first))
    return texts


def without_varied(label: str, varied: tuple[str, object] | None) -> str:
    """Returns the label that a row of a sensitivity study has in its recipe."""
    return label.rpartition(f", {varied[0]} = ")[0] if varied else label
