"""Reads and checks recipes: TOML files that list the tables and rows of a sweep."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from domainbed_ext import files
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.hparam import Hparams

_PACKAGE = Path(__file__).parents[1]
# An installed package holds the checkout's sweeps/ under the first name.
BUILTIN_DIR = next((path for path in [_PACKAGE / "builtin_recipes"] if path.is_dir()), _PACKAGE.parent / "sweeps")
_PAPER_PREFIXES = ("cmcl_", "vaue_")

_RECIPE_KEYS = {
    "format_version": int, "title": str, "remark": str, "n_trials": int, "n_hparams": int, "steps": int,
    "checkpoint_freq": int, "holdout_fraction": float, "hparams": dict, "tables": list, "rows": list,
}  # fmt: skip
_TABLE_KEYS: dict[str, type] = {"dataset": str, "title": str, "quoted": str, "hparams": dict}
_ROW_KEYS = {
    "algorithm": str, "control_for": str, "label": str, "steps": int, "quoted_as": str, "hparams": dict, "vary": dict,
}  # fmt: skip
_KIND_NAMES = {int: "a whole number", float: "a decimal number", str: "text in quotes", dict: "a table"}


@dataclass
class RecipeTable:
    dataset: str
    title: str | None = None
    quoted: str | None = None
    hparams: Hparams = field(default_factory=dict)


@dataclass
class RecipeRow:
    label: str
    algorithm: str = "ERM"
    control_for: str | None = None
    steps: int | None = None
    quoted_as: str | None = None
    hparams: Hparams = field(default_factory=dict)
    vary: dict[str, list[float]] = field(default_factory=dict)

    def variants(self) -> list[tuple[str, tuple[str, float] | None]]:
        """The label, and the varied hyperparameter with its value, of each table row that this stands for."""
        grid = [(name, value) for name, values in self.vary.items() for value in values]
        return [(f"{self.label}, {name} = {value:g}", (name, value)) for name, value in grid] or [(self.label, None)]


@dataclass
class Recipe:
    name: str
    title: str
    tables: list[RecipeTable]
    rows: list[RecipeRow]
    remark: str | None = None
    n_trials: int = 3
    n_hparams: int = 1
    steps: int | None = None
    checkpoint_freq: int | None = None
    holdout_fraction: float = 0.2
    hparams: Hparams = field(default_factory=dict)


def builtin_names() -> list[str]:
    return sorted(path.stem for path in BUILTIN_DIR.glob("*.toml"))


def expand_names(names: list[str]) -> list[str]:
    """`all` stands for every table and figure of the two papers."""
    papers = [name for name in builtin_names() if name.startswith(_PAPER_PREFIXES)]
    return list(dict.fromkeys(expanded for name in names for expanded in (papers if name == "all" else [name])))


def quoted_path(name: str) -> Path:
    return BUILTIN_DIR / "quoted" / f"{name}.csv"


def load(name: str) -> Recipe:
    """A built-in recipe by name, or a file by its path."""
    path = BUILTIN_DIR / f"{name}.toml" if name in builtin_names() else Path(name).expanduser()
    if not path.is_file():
        raise UnknownName("recipe", name, [*builtin_names(), "all"], "Or give the path of a TOML file.")
    try:
        return _parse(tomllib.loads(files.read_typed_text(path)), path)
    except (tomllib.TOMLDecodeError, UserError) as error:
        raise UserError(f"Recipe {path}: {error}") from None


def _parse(content: dict[str, Any], path: Path) -> Recipe:
    _check_keys(content, _RECIPE_KEYS, "the recipe")
    files.check_version(content.pop("format_version", files.FORMAT_VERSION), "it")
    for section in ("tables", "rows"):
        if not content.get(section):
            raise UserError(f"it needs at least one [[{section}]] section.")
    tables = [_parse_table(table, f"table {number}") for number, table in enumerate(content.pop("tables"), 1)]
    rows = [_parse_row(row, f"row {number}") for number, row in enumerate(content.pop("rows"), 1)]
    labels = [row.label for row in rows if not row.vary]
    methods = [row.label for row in rows if not (row.vary or row.control_for)]
    for row in rows:
        if not row.vary and labels.count(row.label) > 1:
            raise UserError(f"two rows are labelled {row.label!r}. Give each a `label` of its own.")
        if row.control_for is not None and row.control_for not in methods:
            raise UnknownName("row in control_for", row.control_for, methods)
    return Recipe(path.stem, content.pop("title", path.stem), tables, rows, **content)


def _parse_table(content: Any, where: str) -> RecipeTable:
    _check_keys(content, _TABLE_KEYS, where)
    if "dataset" not in content:
        raise UserError(f"{where} names no dataset.")
    if "quoted" in content and not quoted_path(content["quoted"]).is_file():
        raise UnknownName(
            "quoted table", content["quoted"], sorted(p.stem for p in quoted_path("").parent.glob("*.csv"))
        )
    return RecipeTable(**content)


def _parse_row(content: Any, where: str) -> RecipeRow:
    _check_keys(content, _ROW_KEYS, where)
    if ("algorithm" in content) == ("control_for" in content):
        raise UserError(f"{where} needs either `algorithm` or `control_for`.")
    if "control_for" in content and set(content) - {"control_for", "label"}:
        raise UserError(f"{where} is a control, which copies its settings: it takes only `control_for` and `label`.")
    if "split" in content.get("hparams", {}):
        raise UserError(f"{where} sets `split`, but a table has one split. Set it for the recipe or the table.")
    for name, values in content.get("vary", {}).items():
        if not (isinstance(values, list) and values and all(type(value) in (int, float) for value in values)):
            raise UserError(f"{where}: vary.{name} must be a list of numbers.")
    return RecipeRow(**{"label": content.get("algorithm") or f"ERM matched to {content['control_for']}"} | content)


def _check_keys(content: Any, kinds: dict[str, type], where: str) -> None:
    if not isinstance(content, dict):
        raise UserError(f"{where} must be a section with keys, not {content!r}.")
    for key, value in content.items():
        if key not in kinds:
            advice = "Hyperparameters go under `hparams`, and the recipe's own keys above its first [section]."
            raise UnknownName(f"key in {where}", key, kinds, advice)
        if type(value) is not kinds[key]:
            wanted = _KIND_NAMES.get(kinds[key], f"written as [[{key}]] sections")
            raise UserError(f"`{key}` in {where} must be {wanted}, not {value!r}.")
