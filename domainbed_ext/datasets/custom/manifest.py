"""The dataset of a user's own images that are listed in a sheet."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.base import ImageDataset, own_data_space
from domainbed_ext.datasets.custom import label_kinds
from domainbed_ext.datasets.index import Domain, Index, Part
from domainbed_ext.datasets.sheets import frames, parquet_tables
from domainbed_ext.datasets.sheets.indexing import index_sheet
from domainbed_ext.datasets.sheets.settings import (
    OPTIONAL_ROLES,
    SPACE,
    NeedsSetting,
    SheetSettings,
    naming_all_settings,
)
from domainbed_ext.datasets.sheets.sheet import Sheet, existing_sheet, read_sheet
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparam, Hparams, Space
from domainbed_ext.utils.text import visible


class Manifest(ImageDataset):
    """Reads the sheet that `--data_dir` names. Its domains are numbered in the order of their names."""

    # The hyperparameters with which the class's methods read the sheet.
    GIVEN: Hparams = {}
    OFFICIAL_FALLBACK_HOLDOUT = 0.2

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> None:
        super().__init__(root, test_envs, hparams)
        self.ENVIRONMENTS = [visible(domain.name) for domain in self.index.domains]
        # The default is true, but a stored run that lacks the setting keeps the splits that it had.
        self.stratifies_groups = hparams.get("stratify_groups", False)

    @classmethod
    def hparam_space(cls) -> Space:
        switches = {
            "groups_within_domains": Hparam(False),
            "stratify_groups": Hparam(True),
            "labels_are_classes": Hparam(False),
        }
        return super().hparam_space() | own_data_space() | SPACE | switches

    @classmethod
    def configured(cls, hparams: Hparams) -> type["Manifest"]:
        return type(cls.__name__, (cls,), {"GIVEN": hparams})

    @classmethod
    def _sheet(cls, root: str | None) -> Sheet:
        with naming_all_settings(functools.partial(_check, root), cls.GIVEN):
            return _read_for_run(root, cls.GIVEN)

    @classmethod
    def environments(cls, root: str | None) -> list[str]:
        return [visible(name) for name in cls._sheet(root).domain_names]

    @classmethod
    def why_one_domain(cls, root: str | None) -> str:
        sheet = cls._sheet(root)
        if not any((sheet.folder / path).exists() for path in sheet.columns["path"]):
            # One message then covers both the domains and the images' folder.
            cls.build_index(root, cls.GIVEN)
        return _how_to_name_domains(sheet)

    @classmethod
    def title(cls, root: str | None) -> str:
        return f"Manifest ({visible(Path(root or '').name)})"

    @classmethod
    def implied_hparams(cls, root: str | None) -> Hparams:
        return {"split": "official"} if "split" in cls._sheet(root).columns else {}

    @classmethod
    def build_index(cls, root: str | None, hparams: Hparams) -> Index:
        with naming_all_settings(functools.partial(_check, root), hparams):
            index = _index(root, hparams)
        sheet = _read_for_run(root, hparams)
        if len({*index.classes, *(hparams.get("class_order") or ())}) < 2:
            raise UserError(f"{sheet.name} has one label, {index.classes[0]!r}. Training needs two or more.")
        if len(index.domains) == 1 and not hparams.get("class_order"):
            note = f"{sheet.name} has one site, so no score on it is evidence about a new one."
            index.notes.append(f"{note} {_how_to_name_domains(sheet)}".strip())
        return index

    def stand_in_pool(self, domain: Domain) -> np.ndarray:
        return np.flatnonzero(domain.parts == Part.TRAIN)


def _how_to_name_domains(sheet: Sheet) -> str:
    need = sheet.roles.missing_domain
    return (
        f"{need} To name the sites, add {sheet.settings.as_typed(need.name, need.value or 'HEADING')}." if need else ""
    )


def _check(root: str | None, hparams: Hparams) -> str | None:
    """Raises unless the sheet can be indexed, and returns a remark if it has no domains."""
    _index(root, hparams)
    need = _read(root, hparams).roles.missing_domain
    return f'{need} If there are several sites, also set "{need.name}": "{need.value or "HEADING"}".' if need else None


def _index(root: str | None, hparams: Hparams) -> Index:
    """Returns the sheet's index. While advice is tried, `hparams` may hold only what the user gave."""
    known = hparams.get("class_order") or ()
    sheet = _read(root, hparams).with_classes(known)
    new_labels = [label for label in sheet.columns["label"] if label not in known]
    objection = label_kinds.objection(new_labels) if new_labels and not hparams.get("labels_are_classes") else None
    if objection:
        problem = f"{sheet.name} seems to have {objection}. If each value is a class, say so."
        raise NeedsSetting(problem, "labels_are_classes", True)
    if hparams.get("split") == "domainbed":
        # The column then decides nothing, whatever it holds.
        sheet = replace(sheet, columns={role: cells for role, cells in sheet.columns.items() if role != "split"})
    elif hparams.get("split") == "official" and "split" not in sheet.columns:
        raise UserError(f"{sheet.name} has no column of splits, so it has no official split.")
    return index_sheet(sheet, hparams.get("allow_missing_files", False), hparams.get("groups_within_domains", False))


def _read_for_run(root: str | None, hparams: Hparams) -> Sheet:
    """Returns the sheet under settings that are no guess. Of a DataFrame, the columns that they use are saved."""
    sheet = _read(root, hparams)
    header = sheet.table.header
    frames.keep_columns(Path(str(root)), [header[position] for position in sheet.roles.used])
    return sheet


def _read(root: str | None, hparams: Hparams) -> Sheet:
    if root is None:
        raise UserError("Manifest needs --data_dir, with the path of a sheet such as labels.csv.")
    path = existing_sheet(frames.with_all_columns(Path(root)))
    marks = tuple((file, folders.marks(file.stat())) for file in parquet_tables.shards_of(path))
    return _read_once(path, marks, SheetSettings.from_hparams(hparams))


@functools.lru_cache(maxsize=1)
def _read_once(path: Path, marks: object, settings: SheetSettings) -> Sheet:
    """Reads a sheet for training, and keeps it until its marks change. Planning a sweep asks for it again and again."""
    # A heading that the user has named must be there.
    named = [role for role in OPTIONAL_ROLES if settings.heading(role) not in (None, role, "")]
    sheet = read_sheet(path, settings, ["path", "label", *named], OPTIONAL_ROLES)
    likely_heading = sheet.roles.likely_domain_heading
    if likely_heading:
        problem = (
            f"{sheet.name} has no column named 'domain', but {likely_heading!r} may hold the domains. If all rows are "
            'of one site, set "domain_column": "" instead.'
        )
        raise NeedsSetting(problem, "domain_column", likely_heading)
    # Training never needs the user's other columns, which may be large.
    sheet.table = replace(sheet.table, rows=sheet.table.rows.iloc[:0].copy())
    return sheet
