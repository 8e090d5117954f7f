"""Labels that tell a table's rows apart."""

from collections.abc import Collection, Sequence

from domainbed_ext.errors import counted
from domainbed_ext.reporting.tables import searches
from domainbed_ext.reporting.tables.table import Row
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.identity import ARGUMENTS, shown
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.settings import SMALL_NETWORK_SIDES

# The notes give these.
_SAID_ELSEWHERE = {"split", "backbone", "freeze_bn", "steps"}
_WITHOUT_BATCH_NORM = (*SMALL_NETWORK_SIDES, "dinov2")


def listed(names: Sequence[str]) -> str:
    """Rows' labels within a sentence. All are quoted where one would read as several."""
    ambiguous = any("," in name or (" and " in name and len(names) > 1) for name in names)
    return ", ".join([f'"{name}"' for name in names] if ambiguous else names)


def backbone_of(run: Run) -> str:
    """With the state of batch norm, which changes results as much as the weights do."""
    name = run.header.backbone
    live = not run.setting.values.get("freeze_bn", True) and name not in _WITHOUT_BATCH_NORM
    return f"{name} with live batch norm" if live else name


def distinguishing_labels(groups: Sequence[Sequence[Run]]) -> tuple[list[str], list[str]]:
    """A label for each row's runs, with just the settings in which rows differ; and the settings that all share."""
    details = [details_of(runs, groups) for runs in groups]
    shared = [item for item in details[0] if all(item in others for others in details)]
    labels = []
    for runs, own in zip(groups, details, strict=True):
        differing = ", ".join(item for item in own if item not in shared)
        labels.append(runs[0].setting.algorithm + (f" ({differing})" if differing else ""))
    return labels, shared


def details_of(runs: Sequence[Run], groups: Sequence[Sequence[Run]]) -> list[str]:
    """What was chosen for these runs, and whatever else tells them from their algorithm's other rows."""
    first = runs[0]
    setting, args = first.setting, first.header.args
    namesakes = [other[0].setting for other in groups if other[0].setting.algorithm == setting.algorithm]
    differing = {name for other in namesakes for name in setting.differences(other)} - (setting.drawn or set())
    names = (differing - {*ARGUMENTS}).union(*(run.setting.chosen for run in runs))
    names |= {name for name in ARGUMENTS if getattr(args, name) != getattr(TrainArgs, name)}
    backbones_differ = any(backbone_of(other[0]) != backbone_of(first) for other in groups)
    left_out = _SAID_ELSEWHERE - ({"freeze_bn"} & differing if not backbones_differ else set())
    sampled = set().union(*(run.setting.drawn or () for run in runs))
    fixed_elsewhere = {
        name for other in groups if other[0].setting.algorithm == setting.algorithm for name in other[-1].setting.chosen
    }
    details = [
        f"{name} searched" if name in sampled else f"{name}={shown(setting.values[name])}"
        for name in sorted((names | (sampled & fixed_elsewhere)) - left_out)
        if name in setting.values
    ]
    details += filter(None, [searches.name_of(runs, groups)])
    # Each algorithm has its own usual length, which the notes give.
    if "steps" in differing and first.steps:
        details.append(counted(first.steps, "step"))
    return details + [backbone_of(first)] * backbones_differ


def with_sources(label: str, domains: Sequence[str], targets: Collection[int]) -> str:
    return f"{label}, trained on {', '.join(name for env, name in enumerate(domains) if env not in targets)}"


def add_draws(rows: Sequence[Row]) -> None:
    """The best of more samples tends to be better, whatever the method."""
    trained = [row for row in rows if row.runs and not row.is_derived]
    if len({row.draws for row in trained}) > 1:
        for row in trained:
            row.label += f" [{counted(row.draws, 'sample')}]"
