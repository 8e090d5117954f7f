"""The user's own images, listed in a sheet."""

import functools
import itertools
import os
import stat
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.base import ImageDataset
from domainbed_ext.datasets.custom import label_kinds, listed_paths, sheet, spelling
from domainbed_ext.datasets.custom.columns import Headings
from domainbed_ext.datasets.custom.sheet import Reading, Sheet
from domainbed_ext.datasets.index import Domain, Entry, Index, Part, make_index, name_key
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.hparam import Hparam, Hparams, Space
from domainbed_ext.utils import limits
from domainbed_ext.utils.garbage import collector_paused
from domainbed_ext.utils.progress import progress
from domainbed_ext.utils.text import visible


class Columns(NamedTuple):
    """Each role's heading, or another form that `columns` reads. An empty one says that there is no such column."""

    path: str = "path"
    label: str = "label"
    domain: str = "domain"
    split: str = "split"
    group: str = "group"

    @classmethod
    def of(cls, hparams: Hparams) -> "Columns":
        names = {role: hparams.get(f"{role}_column", role) for role in cls._fields}
        for role, name in names.items():
            Hparam("").check(f"{role}_column", name)
        return cls(**names)


_REQUIRED, _OPTIONAL = ("path", "label"), ("domain", "split", "group")


class Manifest(ImageDataset):
    """`--data_dir` is the file. Domains are numbered in the order of their names."""

    COLUMNS = Columns()
    READING = Reading()
    OFFICIAL_FALLBACK_HOLDOUT = 0.2

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        super().__init__(root, test_envs, hparams)
        self.ENVIRONMENTS = [visible(domain.name) for domain in self.index.domains]
        # Not the default: a stored run that lacks the setting keeps the splits that it had.
        self.stratifies_groups = hparams.get("stratify_groups", False)

    @classmethod
    def hparam_space(cls) -> Space:
        columns = {f"{role}_column": Hparam(name) for role, name in Columns()._asdict().items()}
        switches = {"groups_within_domains": False, "stratify_groups": True, "labels_are_classes": False}
        return super().hparam_space() | columns | sheet.SPACE | {name: Hparam(on) for name, on in switches.items()}

    @classmethod
    def configured(cls, hparams: Hparams) -> type["Manifest"]:
        return type(cls.__name__, (cls,), {"COLUMNS": Columns.of(hparams), "READING": Reading.of(hparams)})

    @classmethod
    def environments(cls, root: str | None) -> list[str]:
        return list(map(visible, _for_training(root, cls.COLUMNS, cls.READING)[1]))

    @classmethod
    def why_one_domain(cls, root: str | None) -> str:
        listed = _for_training(root, cls.COLUMNS, cls.READING)[0]
        return "" if "domain" in listed.columns else _how_to_name_domains(listed, cls.COLUMNS)

    @classmethod
    def title(cls, root: str | None) -> str:
        return f"Manifest ({visible(Path(root or '').name)})"

    @classmethod
    def implied_hparams(cls, root: str | None) -> Hparams:
        return {"split": "official"} if "split" in _for_training(root, cls.COLUMNS, cls.READING)[0].columns else {}

    @classmethod
    def build_index(cls, root: str | None, hparams: Hparams) -> Index:
        listed = _for_training(root, Columns.of(hparams), Reading.of(hparams))[0]
        if not hparams.get("labels_are_classes") and (found := label_kinds.objection(listed.columns["label"])):
            insist = listed.reading.setting("labels_are_classes", True)
            raise UserError(f"{listed.path} seems to have {found}. If each value is a class, say so with {insist}.")
        if hparams.get("split") == "official" and "split" not in listed.columns:
            raise UserError(f"{listed.path} has no column {hparams['split_column']!r}, so it has no official split.")
        if hparams.get("split") != "official":  # the column then decides nothing, whatever it holds
            listed = listed._replace(columns={role: cells for role, cells in listed.columns.items() if role != "split"})
        if "group" in listed.columns:
            _check_groups(listed)
        index = index_of(listed, hparams["allow_missing_files"])
        if "group" in listed.columns and not hparams["groups_within_domains"]:
            _number_shared_groups(listed, index)
        if len(index.domains) == 1:
            advice = cls.configured(hparams).why_one_domain(root)
            index.notes.append(
                f"{listed.path} has one site, so no score on it is evidence about a new one. {advice}".strip()
            )
        if len({*index.classes, *(hparams.get("class_order") or ())}) < 2:
            raise UserError(f"{listed.path} has one label, {index.classes[0]!r}. Training needs two or more.")
        if tests := sum(int((domain.parts == Part.TEST).sum()) for domain in index.domains):
            index.notes.append(f"The {tests:,} rows marked test are used only where their domain is the target.")
        return index

    def stand_in_pool(self, domain: Domain) -> np.ndarray:
        return np.flatnonzero(domain.parts == Part.TRAIN)


def _for_training(root: str | None, columns: Columns, reading: Reading) -> tuple[Sheet, list[str]]:
    if root is None:
        raise UserError("Manifest needs --data_dir, with the path of a CSV file.")
    path = _existing(Path(root))
    return _with_domains(path, folders.marks(path.stat()), columns, reading)


# Planning a sweep asks for the domains again and again.
@functools.lru_cache(maxsize=1)
def _with_domains(path: Path, marks: tuple[int, int], columns: Columns, reading: Reading) -> tuple[Sheet, list[str]]:
    # A heading that the user has named must be there.
    named = [role for role in _OPTIONAL if getattr(columns, role) not in (role, "")]
    listed = read(path, columns, [*_REQUIRED, *named], _OPTIONAL, reading)
    if "domain" not in listed.columns and columns.domain and Headings(list(listed.header)).likely("domain"):
        one_site = reading.setting("domain_column", "")
        raise UserError(f"If all rows are of one site, say so with {one_site}. {_how_to_name_domains(listed, columns)}")
    return listed, sorted(set(listed.columns.get("domain") or [path.stem]))


def _how_to_name_domains(listed: Sheet, columns: Columns) -> str:
    """What a reader that needs the column says of its absence."""
    try:
        if columns.domain:
            read(listed.path, columns, [*_REQUIRED, "domain"], (), listed.reading)
    except UserError as error:
        return f"{error} "
    return ""


def _existing(path: Path) -> Path:
    # A link to the file is not followed: its paths start from where the user sees it.
    path = path.expanduser().parent.resolve() / path.name
    if not path.is_file():
        found = "a folder, which --dataset ImageFolder reads" if path.is_dir() else "no file"
        raise UserError(f"A manifest is a CSV file, and {path} is {found}.")
    return path


@collector_paused()
def read(
    path: Path,
    columns: Columns,
    required: Collection[str],
    optional: Collection[str] = (),
    reading: Reading | None = None,
    keep_rows: bool = False,
) -> Sheet:
    """The columns of these roles. Paths come back from the file's folder, or absolute where they lie outside it."""
    path, names = _existing(path), {role: getattr(columns, role) for role in (*required, *optional)}
    for role in required:
        if not name_key(names[role]):
            raise UserError(f"{role}_column is empty, but that column is needed.")
    listed = sheet.read(path, {role: name for role, name in names.items() if name}, required, reading, keep_rows)
    if listed.reading.skip_unlabeled and "" in listed.columns.get("label", ()):
        listed = _labelled(listed)
    for role, cells in sorted(listed.columns.items(), key=lambda column: column[0] != "label"):
        if role != "split" and "" in cells:
            lines = [line for line, cell in zip(listed.lines, cells, strict=True) if not cell]
            skip = f", or pass those rows over with {listed.reading.setting('skip_unlabeled', True)}"
            raise UserError(
                f"{path} has an empty {role} ({names[role]!r}) in {_lines(lines)}. Fill in each row's"
                f"{skip if role == 'label' else ''}."
            )
        if role in ("label", "domain", "group"):
            cells[:] = spelling.unified(listed, role)
        if role in ("label", "domain"):
            listed = listed._replace(notes=[*listed.notes, *spelling.look_alikes(listed, role)])
    for role, limit in (("label", limits.MANIFEST_LABELS), ("domain", limits.MANIFEST_DOMAINS)):
        count = len(set(listed.columns.get(role, ())))
        limits.check(f"The number of {role}s in {path}", count, limit, "Is that the right column?")
    listed.columns["path"][:] = listed_paths.located(listed.columns["path"], path.parent, listed.reading.image_root)
    return listed


def _labelled(listed: Sheet) -> Sheet:
    labels = listed.columns["label"]
    if not any(labels):
        raise UserError(f"No row of {listed.path} has a label. predict takes a sheet without labels.")
    return listed._replace(
        lines=list(itertools.compress(listed.lines, labels)),
        columns={role: list(itertools.compress(cells, labels)) for role, cells in listed.columns.items()},
        rows=list(itertools.compress(listed.rows, labels)),
        notes=[*listed.notes, f"Passed over {counted(labels.count(''), 'row')} of {listed.path} with no label."],
    )


def _number_shared_groups(listed: Sheet, index: Index) -> None:
    """In the index's order, as within a domain."""
    group_of = dict(zip(listed.columns["path"], listed.columns["group"], strict=True))
    own = [[group_of[path] for path in domain.paths] for domain in index.domains]
    sites = Counter(group for groups in own for group in dict.fromkeys(groups))
    numbers = {group: number for number, group in enumerate(g for g, count in sites.items() if count > 1)}
    for domain, groups in zip(index.domains, own, strict=True):
        domain.shared_groups = np.array([numbers.get(group, -1) for group in groups]) if numbers else None


def _check_groups(listed: Sheet) -> None:
    groups = listed.columns["group"]
    domains = listed.columns.get("domain") or [""] * len(groups)
    if "split" in listed.columns:
        parts = [part.name.lower() for part in _parts(listed)]
        advice = "Give all of a group's rows one split, or leave the splitting to --split domainbed."
        _refuse_two_values(listed, list(zip(domains, groups, strict=True)), groups, "group", parts, "split", advice)


def _refuse_two_values(
    listed: Sheet, keys: Sequence[object], shown: list[str], noun: str, values: list[str], role: str, advice: str
) -> None:
    """Rows with equal keys must have equal values."""
    first: dict[object, int] = {}
    clashes: dict[object, str] = {}
    for row, key in enumerate(keys):
        other = first.setdefault(key, row)
        if values[other] != values[row] and key not in clashes:
            both = ", ".join(f"{values[at]!r} in line {listed.lines[at]}" for at in (other, row))
            clashes[key] = f"{shown[row]} ({both})"
    if clashes:
        found = examples(list(clashes.values()))
        raise UserError(f"{listed.path} gives {counted(len(clashes), noun)} two {role}s: {found}. {advice}")


def _parts(listed: Sheet) -> list[Part]:
    cells = listed.columns.get("split")
    if cells is None:
        return [Part.NONE] * len(listed.lines)
    meant = dict(listed.reading.split_values)
    part_of = {c: folders.SPLIT_FOLDERS.get(name_key(meant.get(c, c)), Part.NONE) for c in dict.fromkeys(cells)}
    if unknown := [cell for cell, part in part_of.items() if part is Part.NONE]:
        lines = [line for line, other in zip(listed.lines, cells, strict=True) if other == unknown[0]]
        example = meant | {cell: _likely_split(cell) for cell in sorted(unknown)[:10]}
        raise UserError(
            f"{listed.path} has the split {unknown[0]!r} in {_lines(lines)}. Say which of train, val and test each "
            f"value means, as in {listed.reading.setting('split_values', example)}; the data's description has that. "
            "Or pass the column over with --split domainbed."
        )
    return [part_of[cell] for cell in cells]


def _likely_split(cell: str) -> str:
    """For the example alone: data sets number their splits in different orders."""
    return (folders.split_named(cell) or {"0": Part.TRAIN, "1": Part.VAL}.get(cell, Part.TEST)).name.lower()


def file_marks(listed: Sheet) -> tuple[list[tuple[int, int] | None], list[str]]:
    """Each row's `folders.marks`, or None if its file is missing; and the missing files with their lines."""
    folder, paths = str(listed.path.parent), listed.columns["path"]
    marks = [_marks(os.path.join(folder, path)) for path in progress("Indexing", " images", paths, total=len(paths))]
    return marks, [f"{paths[row]} (line {listed.lines[row]})" for row, own in enumerate(marks) if own is None]


def _marks(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return None if stat.S_ISDIR(status.st_mode) else folders.marks(status)


def missing_message(listed: Sheet, missing: Sequence[str]) -> str:
    home, reading = listed.path.parent, listed.reading
    message = f"{listed.path} names {counted(len(missing), 'missing file')}: {examples(missing)}."
    if reading.image_root:
        return f"{message} They were looked for in the image_root, {home / Path(reading.image_root).expanduser()}."
    message += f" Paths are absolute, or start from {home}."
    if 2 * len(missing) <= len(listed.lines):
        return message
    if root := listed_paths.likely_root(listed.columns["path"], home):
        return f"{message} The files seem to be here, which {reading.setting('image_root', str(root))} would say."
    return (
        f"{message} Nothing is downloaded. If they are elsewhere, say where: {reading.setting('image_root', 'FOLDER')}."
    )


@collector_paused()
def index_of(listed: Sheet, allow_missing: bool, remedy: str = '"allow_missing_files": true') -> Index:
    """Without a column of domains there is one, named after the file."""
    columns, parts = listed.columns, _parts(listed)
    paths, domains = columns["path"], columns.get("domain") or [listed.path.stem] * len(listed.lines)
    repeats = len(paths) - len(set(paths))
    for role in [role for role in columns if role != "path"] if repeats else []:
        values = [part.name.lower() for part in parts] if role == "split" else columns[role]
        _refuse_two_values(listed, paths, paths, "image", values, role, "Keep one row for each image.")
    marks, missing = file_marks(listed)
    if missing and (not allow_missing or len(missing) == len(paths)):
        helps = not allow_missing and len(missing) < len(paths)
        raise UserError(missing_message(listed, missing) + f" To go on without them: {remedy}" * helps)
    entries: dict[str, dict[str, Entry]] = defaultdict(dict)
    for path, label, domain, part, own in zip(paths, columns["label"], domains, parts, marks, strict=True):
        if own is not None:
            entries[domain][path] = Entry(label, "", "", path, part, *own)
    if empty := sorted(set(domains) - entries.keys()):
        raise UserError(f"All files of {examples(empty)} are missing. {missing_message(listed, missing)}")
    notes = [*listed.notes, *[f"Ignored {counted(repeats, 'repeated row')} of {listed.path}."] * bool(repeats)]
    notes += [f"{missing_message(listed, missing)} They are left out."] * bool(missing)
    found = [(name, listed.path.parent, list(entries[name].values())) for name in sorted(entries)]
    index = make_index(found, notes, exact_classes=True)
    index.absent, index.lists = missing, [listed.path]
    group_of = dict(zip(paths, columns["group"], strict=True)) if "group" in columns else None
    for own_domain in index.domains:
        own_domain.listed_in = listed.path.name
        if group_of:  # numbered in the index's order, so that neither their names nor the rows' order counts
            numbers: dict[str, int] = {}
            own_domain.groups = np.array([numbers.setdefault(group_of[p], len(numbers)) for p in own_domain.paths])
    return index


def _lines(lines: Sequence[int]) -> str:
    return f"line{'s' * (len(lines) > 1)} {examples(lines)}"
