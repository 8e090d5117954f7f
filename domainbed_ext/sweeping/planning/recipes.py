"""Reads and checks recipes, which are TOML files that list the tables and rows of a sweep."""

import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs import lineage
from domainbed_ext.runs.formats import versions
from domainbed_ext.runs.identity import as_text
from domainbed_ext.runs.settings import INCIDENTAL
from domainbed_ext.sweeping.planning import grids, older_formats
from domainbed_ext.sweeping.planning.request import Request, check_types
from domainbed_ext.utils import limits
from domainbed_ext.utils.text import read_typed_text, typing_advice

_PACKAGE = Path(__file__).parents[2]
# An installed package holds the checkout's sweeps/ under this name.
_INSTALLED_DIR = _PACKAGE / "builtin_recipes"
BUILTIN_DIR = _INSTALLED_DIR if _INSTALLED_DIR.is_dir() else _PACKAGE.parent / "sweeps"
_PAPER_PREFIXES = ("cmcl_", "vaue_")

# The options of `sweep` that a recipe may set, and those whose default is another in a recipe.
_OPTION_KEYS = ("n_trials", "n_hparams", "steps", "checkpoint_freq", "holdout_fraction")
_OPTION_DEFAULTS = {"n_hparams": 1, "single_test_envs": True}
# The fields of Recipe that are filled in on loading, and are no keys of the file.
_FILLED_IN = ("name", "folder", "options", "shares_seeds")

# TOML also has dates and times, which no hyperparameter takes.
_Scalar = bool | int | float | str
_Hparams = dict[str, _Scalar | list[_Scalar] | dict[str, _Scalar]]
_Grid = dict[str, list[_Scalar | list[_Scalar]]]
# A hyperparameter of a sensitivity study, and one of its values.
Varied = tuple[str, _Scalar]
# These change the validation images or their score, so source validation cannot choose among their values.
_UNSEARCHABLE = ("split", "validation", "augment_validation", "find_copies", "stratify_groups")


class RecipeTable(Struct):
    # A table without a dataset stands for one table on each of --datasets.
    dataset: str = ""
    title: str | None = None
    caption: str | None = None
    label: str | None = None
    quoted: str | None = None
    hparams: _Hparams = {}


class RecipeRow(Struct):
    label: str = ""
    latex_label: str | None = None
    algorithm: str = ""
    control_for: str | None = None
    steps: int | None = None
    quoted_as: str | None = None
    hparams: _Hparams = {}
    vary: dict[str, list[_Scalar]] = {}
    # Without these two keys, the row is searched as the recipe says.
    search: _Grid | None = None
    n_hparams: Annotated[int, Meta(ge=1, le=limits.DRAWS)] | None = None
    # A derived row has one of these three keys, which name other rows.
    soup_of: str | None = None
    ensemble_of: str | Annotated[list[str], Meta(min_length=1)] | None = None
    adapted_from: str | None = None
    greedy: bool = False

    @property
    def parents(self) -> list[str]:
        """The labels of the rows that this one is made from."""
        labels = self.soup_of or self.ensemble_of or self.adapted_from or []
        return [labels] if isinstance(labels, str) else list(dict.fromkeys(labels))

    def variants(self) -> list[tuple[str, Varied | None]]:
        """Returns the label and the varied value of each row that this one stands for in a table."""
        if not self.vary:
            return [(self.label, None)]
        return [
            (f"{self.label}, {name} = {_in_a_label(value)}", (name, value))
            for name, values in self.vary.items()
            for value in values
        ]


def _in_a_label(value: _Scalar) -> str:
    return as_text(value) if isinstance(value, bool | str) else f"{value:g}"


class Recipe(Struct):
    tables: Annotated[list[RecipeTable], Meta(min_length=1)]
    rows: Annotated[list[RecipeRow], Meta(min_length=1)]
    title: str = ""
    remark: str | None = None
    caption: str | None = None
    label: str | None = None
    quoted: str | None = None
    steps_are_gradient_steps: bool = False
    # A length in passes over the data. `steps` is then its limit.
    epochs: Annotated[float, Meta(gt=0, le=limits.STEPS)] | None = None
    checkpoints: Annotated[int, Meta(ge=1, le=limits.CHECKPOINTS)] | None = None
    # Whether each table ends by choosing a row.
    recommend: bool = False
    hparams: _Hparams = {}
    search: _Grid = {}
    # The file's name without its ending, and the folder that it is in.
    name: str = ""
    folder: str = ""
    # The recipe's values for options of `sweep`, which a launch may override.
    options: dict[str, Any] = {}
    # Whether all rows of a trial have one seed.
    shares_seeds: bool = True

    @property
    def as_written(self) -> Request:
        """The request of a launch that overrides nothing."""
        return Request.of(self.options)

    def runs(self, table: RecipeTable, launched: Hparams) -> Iterator[tuple[str, str, Hparams]]:
        """Yields each row's algorithm, dataset and hyperparameters, and again with each searched or varied value."""
        for row in self.rows:
            given = self.hparams | table.hparams | launched | row.hparams
            yield row.algorithm, table.dataset, given
            for name, values in (self.search | (row.search or {}) | row.vary).items():
                yield from ((row.algorithm, table.dataset, given | {name: value}) for value in values)

    def with_datasets(self, datasets: list[str]) -> "Recipe":
        """Returns the recipe with each table that names no dataset repeated for each of these."""
        tables = []
        for table in self.tables:
            if table.dataset:
                tables.append(table)
            elif datasets:
                tables += [msgspec.structs.replace(table, dataset=name) for name in dict.fromkeys(datasets)]
            else:
                raise UserError(f"Recipe {self.name}: a table names no dataset, so it needs --datasets.")
        return msgspec.structs.replace(self, tables=tables)


def builtin_names() -> list[str]:
    return sorted(path.stem for path in BUILTIN_DIR.glob("*.toml"))


def expand_names(names: list[str]) -> list[str]:
    """Replaces `all` by the recipes of the two papers' tables and figures, and drops repeats."""
    papers = [name for name in builtin_names() if name.startswith(_PAPER_PREFIXES)]
    expanded = []
    for name in names:
        expanded += papers if name == "all" else [name]
    return list(dict.fromkeys(expanded))


def quoted_path(name: str) -> Path:
    """Returns the path of a table of figures that are quoted from a paper."""
    return BUILTIN_DIR / "quoted" / f"{name}.csv"


def load(name: str) -> Recipe:
    """Reads a built-in recipe by its name, or a file by its path. Raises UserError for any mistake in it."""
    path = BUILTIN_DIR / f"{name}.toml" if name in builtin_names() else Path(name).expanduser()
    if not path.is_file():
        raise UnknownName("recipe", name, [*builtin_names(), "all"], "Or give the path of a TOML file.")
    limits.check(f"The size of the recipe {path} in bytes", path.stat().st_size, limits.RECIPE_BYTES)
    # Text that was copied from a web page has no-break spaces.
    text = read_typed_text(path).replace("\u00a0", " ")
    try:
        recipe = _convert(tomllib.loads(text), path)
        _check_tables(recipe)
        _check_search(recipe.search, recipe.hparams, recipe.options["n_hparams"], "the recipe")
        for number, row in enumerate(recipe.rows, 1):
            _check_row(row, f"row {number}")
            _fill_in_row(row)
        _check_labels(recipe.rows)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"Recipe {path}: {error}.{typing_advice(text)}") from None
    except (UserError, RecursionError) as error:
        raise UserError(f"Recipe {path}: {error}") from None
    return recipe


def _convert(content: dict[str, Any], path: Path) -> Recipe:
    """Checks the keys and types of a file's content, and returns it as a recipe."""
    options = {key: content[key] for key in _OPTION_KEYS if key in content}
    try:
        if "format_version" in content:
            versions.RECIPE.check(msgspec.convert(content, _Versioned).format_version, "it")
        _check_sections(content)
        check_types(options)
        recipe = msgspec.convert(older_formats.current_recipe(content), Recipe)
    except msgspec.ValidationError as error:
        raise UserError(f"{error}. Numbers, true and false take no quotes, and text does.") from None
    recipe.name, recipe.folder, recipe.options = path.stem, str(path.parent), _OPTION_DEFAULTS | options
    recipe.title = recipe.title or recipe.name
    return recipe


class _Versioned(Struct):
    format_version: int


def _check_sections(content: dict[str, Any]) -> None:
    recipe_keys = [key for key in Recipe.__struct_fields__ if key not in _FILLED_IN]
    _check_keys(content, ["format_version", *_OPTION_KEYS, *recipe_keys], "the recipe")
    for noun, section_class in (("table", RecipeTable), ("row", RecipeRow)):
        sections = content.get(f"{noun}s")
        if not isinstance(sections, list):
            raise UserError(f"it needs one or more [[{noun}s]] sections, each with double brackets.")
        for number, section in enumerate(sections, 1):
            if isinstance(section, dict):
                _check_keys(section, list(section_class.__struct_fields__), f"{noun} {number}")


def _check_keys(section: dict[str, Any], known: list[str], where: str) -> None:
    """Raises for an unknown key or a date. msgspec would not name the nearest known key, or the date's key."""
    unknown = [key for key in section if key not in known]
    if unknown:
        advice = "Hyperparameters go under `hparams`, and the recipe's own keys above its first [section]."
        raise UnknownName(f"key in {where}", unknown[0], known, advice)
    for key in ("search", "vary"):
        _check_lists(section.get(key, {}), f"`{key}` in {where}")
    hparams = section.get("hparams")
    if not isinstance(hparams, dict):
        return
    for name, value in hparams.items():
        if name in ("search", "vary", "quoted", "caption", "latex_label", *_OPTION_KEYS):
            raise UserError(f"`{name}` is no hyperparameter. In {where}, write it above `hparams`, and not within it.")
        if not isinstance(value, _Scalar | list | dict):
            raise UserError(
                f"the hyperparameter {name} in {where} cannot be a {type(value).__name__}. Put text in quotes."
            )


def _check_lists(lists: object, where: str) -> None:
    """Raises unless each hyperparameter has a list of distinct values, which make distinct runs."""
    if not isinstance(lists, dict):
        raise UserError(f"{where} needs a list for each hyperparameter, as in {{ lr = [1e-5, 3e-5] }}.")
    for name, values in lists.items():
        if name in _OPTION_KEYS:
            raise UserError(f"{where} takes only hyperparameters. `{name}` is a key of its own, with one value.")
        if not (isinstance(values, list) and values):
            raise UserError(f"{where} needs a list of one or more values for {name}, in square brackets.")
        limits.check(f"The number of values of {name} for {where}", len(values), limits.DRAWS)
        for place, value in enumerate(values):
            if not isinstance(value, _Scalar | list) or (isinstance(value, list) and where.startswith("`vary`")):
                raise UserError(f"{where} cannot take a {type(value).__name__} as a value of {name}.")
            if values.index(value) < place:
                raise UserError(f"{where} has the value {as_text(value)} twice for {name}.")
        if name in INCIDENTAL:
            raise UserError(f"{where} names {name}, which does not tell runs apart. Give it one value in `hparams`.")


def _check_search(grid: _Grid, fixed: Collection[str], n_hparams: int | None, where: str) -> None:
    """Raises if a grid is too large, or contradicts what stands beside it."""
    limits.check(f"The number of points of `search` in {where}", grids.size(grid), limits.DRAWS)
    if grid and (n_hparams or 1) > 1:
        raise UserError(f"{where} has both a grid (`search`) and random samples (`n_hparams`). Give one of them.")
    for name in grid:
        if name in fixed:
            raise UserError(f"{where} has {name} in `search`, and also in `hparams` or `vary`. Give it once.")
        if name in _UNSEARCHABLE:
            raise UserError(f"{where} has {name} in `search`, but the validation scores of its values do not compare.")


def _check_tables(recipe: Recipe) -> None:
    if recipe.checkpoints and "checkpoint_freq" in recipe.options:
        raise UserError("`checkpoints` and `checkpoint_freq` both say when to evaluate. Give one of them.")
    if recipe.checkpoints and not (recipe.options.get("steps") or recipe.epochs):
        raise UserError("`checkpoints` needs the recipe's `steps` or `epochs`.")


def _check_row(row: RecipeRow, where: str) -> None:
    kinds = [row.algorithm, row.control_for, row.soup_of, row.ensemble_of, row.adapted_from]
    if sum(bool(kind) for kind in kinds) != 1:
        raise UserError(
            f"{where} needs exactly one of `algorithm`, `control_for`, `soup_of`, `ensemble_of` and `adapted_from`."
        )
    if row.greedy and not row.soup_of:
        raise UserError(f"{where} sets `greedy`, which goes with `soup_of`.")
    for key in ("hparams", "vary", "search", "n_hparams", "steps"):
        if not row.algorithm and getattr(row, key) not in (None, {}):
            raise UserError(f"{where} takes its settings and its search from another row, so it takes no `{key}`.")
    if "split" in row.hparams | row.vary:
        raise UserError(f"{where} sets `split`, but a table has one split. Set it for the recipe or the table.")
    _check_search(row.search or {}, row.hparams | row.vary, row.n_hparams, where)


def _fill_in_row(row: RecipeRow) -> None:
    """Sets the algorithm of a control or a derived row, and the label of a row that has none."""
    parents = " and ".join(row.parents)
    if row.control_for:
        row.algorithm, label = "ERM", f"ERM matched to {row.control_for}"
    elif row.soup_of:
        row.algorithm, label = lineage.SOUP, f"Greedy soup of {parents}" if row.greedy else f"Soup of {parents}"
    elif row.ensemble_of:
        row.algorithm, label = lineage.ENSEMBLE, f"Ensemble of {parents}"
    elif row.adapted_from:
        row.algorithm, label = lineage.ADAPTED, f"T3A on {parents}"
    else:
        label = row.algorithm
    row.label = row.label or label


def _check_labels(rows: list[RecipeRow]) -> None:
    """Raises if two rows have one label, or if a row refers to a label that it cannot use."""
    labels = [label for row in rows for label, _ in row.variants()]
    if len(set(labels)) < len(labels):
        raise UserError(f"two rows are labelled {max(labels, key=labels.count)!r}. Give each a `label` of its own.")
    methods = [row.label for row in rows if not (row.control_for or row.parents)]
    for position, row in enumerate(rows):
        if row.control_for is not None and row.control_for not in methods:
            raise UnknownName("row in control_for", row.control_for, methods)
        _check_parents(row, rows[:position])


def _check_parents(row: RecipeRow, rows_above: list[RecipeRow]) -> None:
    """Raises unless the row is made from suitable rows above it, which also rules out a circle."""
    choices = []
    for other in rows_above:
        is_trained = not other.parents and not other.vary
        if is_trained or (other.soup_of and not row.soup_of):
            choices.append(other.label)
    for label in row.parents:
        if label not in choices:
            kinds = "a trained row" if row.soup_of else "a trained row or a soup"
            raise UnknownName(f"row to make {row.label!r} from:", label, choices, f"It must be {kinds}, further up.")
