"""The dataset of a user's own images that are listed in a sheet."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.base import ImageDataset
from domainbed_ext.datasets.custom import label_kinds
from domainbed_ext.datasets.index import Domain, Index, Part
from domainbed_ext.datasets.sheets.indexing import index_sheet
from domainbed_ext.datasets.sheets.settings import SPACE, SheetSettings
from domainbed_ext.datasets.sheets.sheet import Sheet, existing_file, read_sheet
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparam, Hparams, Space
from domainbed_ext.utils.text import visible

_OPTIONAL_ROLES = ("domain", "split", "group")


class Manifest(ImageDataset):
    """Reads the sheet that `--data_dir` names. Its domains are numbered in the order of their names."""

    SETTINGS = SheetSettings()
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
        return super().hparam_space() | SPACE | switches

    @classmethod
    def configured(cls, hparams: Hparams) -> type["Manifest"]:
        return type(cls.__name__, (cls,), {"SETTINGS": SheetSettings.from_hparams(hparams)})

    @classmethod
    def environments(cls, root: str | None) -> list[str]:
        return [visible(name) for name in _read(root, cls.SETTINGS).domain_names]

    @classmethod
    def why_one_domain(cls, root: str | None) -> str:
        return _read(root, cls.SETTINGS).how_to_name_domains

    @classmethod
    def title(cls, root: str | None) -> str:
        return f"Manifest ({visible(Path(root or '').name)})"

    @classmethod
    def implied_hparams(cls, root: str | None) -> Hparams:
        return {"split": "official"} if "split" in _read(root, cls.SETTINGS).columns else {}

    @classmethod
    def build_index(cls, root: str | None, hparams: Hparams) -> Index:
        sheet = _read(root, SheetSettings.from_hparams(hparams))
        if not hparams.get("labels_are_classes"):
            _check_labels_are_classes(sheet)
        if hparams.get("split") != "official":
            # The column then decides nothing, whatever it holds.
            sheet = replace(sheet, columns={role: cells for role, cells in sheet.columns.items() if role != "split"})
        elif "split" not in sheet.columns:
            raise UserError(f"{sheet.name} has no column {sheet.settings.split_column!r}, so it has no official split.")
        index = index_sheet(sheet, hparams["allow_missing_files"], hparams["groups_within_domains"])
        if len({*index.classes, *(hparams.get("class_order") or ())}) < 2:
            raise UserError(f"{sheet.name} has one label, {index.classes[0]!r}. Training needs two or more.")
        if len(index.domains) == 1:
            note = f"{sheet.name} has one site, so no score on it is evidence about a new one."
            index.notes.append(f"{note} {sheet.how_to_name_domains}".strip())
        test_count = index.count(Part.TEST)
        if test_count:
            index.notes.append(f"The {test_count:,} rows marked test are used only where their domain is the target.")
        return index

    def stand_in_pool(self, domain: Domain) -> np.ndarray:
        return np.flatnonzero(domain.parts == Part.TRAIN)


def _check_labels_are_classes(sheet: Sheet) -> None:
    objection = label_kinds.objection(sheet.columns["label"])
    if objection:
        setting = sheet.settings.as_typed("labels_are_classes", True)
        raise UserError(f"{sheet.name} seems to have {objection}. If each value is a class, say so with {setting}.")


def _read(root: str | None, settings: SheetSettings) -> Sheet:
    if root is None:
        raise UserError("Manifest needs --data_dir, with the path of a sheet such as labels.csv.")
    path = existing_file(Path(root))
    return _read_once(path, folders.marks(path.stat()), settings)


@functools.lru_cache(maxsize=1)
def _read_once(path: Path, marks: folders.FileMarks, settings: SheetSettings) -> Sheet:
    """Reads a sheet for training, and keeps it until its marks change. Planning a sweep asks for it again and again."""
    # A heading that the user has named must be there.
    named = [role for role in _OPTIONAL_ROLES if settings.heading(role) not in (role, "")]
    sheet = read_sheet(path, settings, ["path", "label", *named], _OPTIONAL_ROLES)
    if sheet.likely_domain_heading:
        one_site = settings.as_typed("domain_column", "")
        by_site = settings.as_typed("domain_column", sheet.likely_domain_heading)
        raise UserError(
            f"{sheet.name} has no column named 'domain', but it has {sheet.likely_domain_heading!r}. If all rows are "
            f"of one site, say so with {one_site}. If that column holds the domains, name it with {by_site}."
        )
    # Training never needs the user's other columns, which may be large.
    sheet.table = replace(sheet.table, rows=sheet.table.rows.iloc[:0].copy())
    return sheet
