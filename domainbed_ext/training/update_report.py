"""The lines with which an update ends: each class's recall before and after, and which model was kept."""

from collections.abc import Sequence

from domainbed_ext.errors import counted, examples
from domainbed_ext.runs import parent
from domainbed_ext.runs.parent import Counts
from domainbed_ext.runs.records import Record
from domainbed_ext.utils.text import visible

# By "old" or "new", and then by class: `images`, `before` and `after`.
Recalls = dict[str, dict[str, dict[str, float]]]
_TITLES = {"old": "old sites", "new": "new site"}


def recalls(first: Record, kept: Record) -> Recalls:
    """Returns the recalls of the parent and of the kept model, for the classes that have validation images."""
    all_counts = Counts.of(first, "update_images"), Counts.of(first["parent"]), Counts.of(kept)
    result = {}
    for side in _TITLES:
        images, before, after = (counts.old_by_class if side == "old" else counts.new_by_class for counts in all_counts)
        result[side] = {
            name: {"images": count, "before": before[name] / count, "after": after[name] / count}
            for name, count in sorted(images.items())
            if count
        }
    return result


def table(recalls: Recalls) -> list[str]:
    """Returns a line for each class, and one for all of them."""
    sides = {_TITLES[side]: by_class for side, by_class in recalls.items() if by_class}
    names = sorted({name for by_class in sides.values() for name in by_class})
    rows = [["", *sides], ["class", *["images  before   after"] * len(sides)]]
    for name in names:
        rows.append([visible(name), *(_cell([side[name]] if name in side else []) for side in sides.values())])
    rows.append(["all classes", *(_cell(list(side.values())) for side in sides.values())])
    width = max(len(row[0]) for row in rows)
    lines = [f"  {name:<{width}}{''.join(f'{cell:>26}' for cell in cells)}" for name, *cells in rows]
    return ["Recall before and after the update, on validation images, which trained neither model:", *lines]


def _cell(classes: Sequence[dict[str, float]]) -> str:
    images = sum(each["images"] for each in classes)
    shares = [
        f"{sum(each['images'] * each[when] for each in classes) / images:.1%}" if images else "-"
        for when in ("before", "after")
    ]
    return f"{images:,}{shares[0]:>8}{shares[1]:>8}"


def verdict(records: Sequence[Record], kept: Record) -> list[str]:
    """Returns the sentences that say what the figures cannot show, and last of all which model was kept."""
    first, last = records[0], records[-1]
    images, before = Counts.of(first, "update_images"), Counts.of(first["parent"])
    lines = []
    if not images.old:
        lines.append("No image of the old sites was scored, so it is not known what training has cost there.")
    if images.new < parent.FEW_IMAGES and (images.new or images.new_trained):
        lines.append(f"The new site has {counted(images.new, 'validation image')}, which is too few to measure it.")
    harm = parent.harm(Counts.of(last), before, images)
    if harm:
        lines.append(f'At the last step {visible(harm)}. More labels or a lower "lr" may help.')
    if kept["step"] == parent.PARENT_STEP:
        if first["parent"]["lacks"]:
            lines.append(f"The parent cannot predict {examples(first['parent']['lacks'])}.")
        return [*lines, f"Kept the parent, unchanged: no checkpoint beats it{' without harm' if harm else ''}."]
    if parent.has_enough_images(images):
        reason = "best checkpoint that beats the parent on the validation images"
    elif images.new or images.new_trained:
        reason = "last checkpoint that has learnt from the new images"
    else:
        reason = "last checkpoint that beats the parent"
    harmless = " and does no harm at the old sites" if images.old else ""
    return [
        *lines,
        f"Kept the update: step {kept['step']:,} is the {reason}{harmless}. Calibrate it anew.",
    ]
