"""Reads and checks recipes: TOML files that list the tables and rows of a sweep."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.runs import lineage, versions
from domainbed_ext.utils import limits
from domainbed_ext.utils import text as typed_text

_PACKAGE = Path(__file__).parents[2]
# An installed package holds the checkout's sweeps/ under the first name.
BUILTIN_DIR = next((path for path in [_PACKAGE / "builtin_recipes"] if path.is_dir()), _PACKAGE.parent / "sweeps")
_PAPER_PREFIXES = ("cmcl_", "vaue_")

# TOML also has dates and times, which no hyperparameter is.
_Value = bool | int | float | str
_Hparams = dict[str, _Value | list[_Value]]


class RecipeTable(Struct):
    # Without one, the table stands for one on each of --datasets.
    dataset: str = ""
    title: str | None = None
    quoted: str | None = None
    hparams: _Hparams = {}


class RecipeRow(Struct):
    label: str = ""
    algorithm: str = ""
    control_for: str | None = None
    steps: int | None = None
    quoted_as: str | None = None
    hparams: _Hparams = {}
    vary: dict[str, Annotated[list[int | float], Meta(min_length=1)]] = {}
    # A derived row has one of these three, which name other rows.
    soup_of: str | None = None
    ensemble_of: str | Annotated[list[str], Meta(min_length=1)] | None = None
    adapted_from: str | None = None
    greedy: bool = False

    @property
    def parents(self) -> list[str]:
        given = self.soup_of or self.ensemble_of or self.adapted_from or []
        return [given] if isinstance(given, str) else list(dict.fromkeys(given))

    def variants(self) -> list[tuple[str, tuple[str, float] | None]]:
        """The label, and the varied hyperparameter with its value, of each table row that this stands for."""
        grid = [(name, value) for name, values in self.vary.items() for value in values]
        return [(f"{self.label}, {name} = {value:g}", (name, value)) for name, value in grid] or [(self.label, None)]


class Recipe(Struct):
    tables: Annotated[list[RecipeTable], Meta(min_length=1)]
    rows: Annotated[list[RecipeRow], Meta(min_length=1)]
    format_version: int = versions.RECIPE.version
    title: str = ""
    remark: str | None = None
    n_trials: int = 3
    n_hparams: int = 1
    steps: int | None = None
    steps_are_gradient_steps: bool = False
    # A length that fits the data, in gradient steps. `steps` is then its limit.
    epochs: Annotated[float, Meta(gt=0, le=limits.STEPS)] | None = None
    checkpoint_freq: int | None = None
    checkpoints: Annotated[int, Meta(ge=1, le=limits.CHECKPOINTS)] | None = None
    # Whether each table ends by choosing a row.
    recommend: bool = False
    holdout_fraction: float = 0.2
    hparams: _Hparams = {}
    # The file's, and no key.
    name: str = ""

    @property
    def shares_seeds(self) -> bool:
        """Whether all rows of a trial have one seed. Up to format 3, each algorithm has DomainBed's own."""
        return self.format_version >= 4

    def on(self, datasets: list[str] | None) -> "Recipe":
        """With a dataset in every table."""
        if not datasets and not all(table.dataset for table in self.tables):
            raise UserError(f"Recipe {self.name}: a table names no dataset, so it needs --datasets.")
        tables = [
            msgspec.structs.replace(table, dataset=name)
            for table in self.tables
            for name in ([table.dataset] if table.dataset else dict.fromkeys(datasets or []))
        ]
        return msgspec.structs.replace(self, tables=tables)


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
    limits.check(f"The size of the recipe {path} in bytes", path.stat().st_size, limits.RECIPE_BYTES)
    # Text that was copied from a web page has no-break spaces.
    text = typed_text.read_typed_text(path).replace("\u00a0", " ")
    try:
        return _parse(tomllib.loads(text), path.stem)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"Recipe {path}: {error}.{typed_text.typing_advice(text)}") from None
    except (UserError, RecursionError) as error:
        raise UserError(f"Recipe {path}: {error}") from None


def _parse(content: dict[str, Any], name: str) -> Recipe:
    if type(version := content.get("format_version")) is int:
        versions.RECIPE.check(version, "it")
    _check_keys(content, Recipe, "the recipe")
    for section, kind in (("tables", RecipeTable), ("rows", RecipeRow)):
        if not isinstance(content.get(section), list):
            raise UserError(f"it needs one or more [[{section}]] sections, each with double brackets.")
        for number, item in enumerate(content[section], 1):
            _check_keys(item, kind, f"{section[:-1]} {number}")
    try:
        recipe = msgspec.convert(content, Recipe)
    except msgspec.ValidationError as error:
        raise UserError(f"{error}. Numbers, true and false take no quotes, and text does.") from None
    recipe.name, recipe.title = name, recipe.title or name
    if recipe.checkpoints and (recipe.checkpoint_freq or not (recipe.steps or recipe.epochs)):
        raise UserError("`checkpoints` needs the recipe's `steps` or `epochs`, and stands in for `checkpoint_freq`.")
    for table in recipe.tables:
        if table.quoted is not None and not quoted_path(table.quoted).is_file():
            raise UnknownName(
                "quoted table", table.quoted, sorted(p.stem for p in quoted_path("").parent.glob("*.csv"))
            )
    for number, row in enumerate(recipe.rows, 1):
        _complete_row(row, f"row {number}")
    labels = [label for row in recipe.rows for label, _ in row.variants()]
    methods = [row.label for row in recipe.rows if not (row.vary or row.control_for or row.parents)]
    if len(set(labels)) < len(labels):
        raise UserError(f"two rows are labelled {max(labels, key=labels.count)!r}. Give each a `label` of its own.")
    for row in recipe.rows:
        if row.control_for is not None and row.control_for not in methods:
            raise UnknownName("row in control_for", row.control_for, methods)
        _check_parents(row, {other.label: other for other in recipe.rows[: recipe.rows.index(row)]})
    return recipe


def _check_parents(row: RecipeRow, earlier: dict[str, RecipeRow]) -> None:
    """Only rows above it, so that there is no circle."""
    allowed = () if row.soup_of else (lineage.SOUP,)
    choices = [
        label
        for label, other in earlier.items()
        if not other.vary and (not other.parents or other.algorithm in allowed)
    ]
    for label in row.parents:
        if label not in choices:
            kinds = "a trained row" if row.soup_of else "a trained row or a soup"
            raise UnknownName(f"row to make {row.label!r} from:", label, choices, f"It must be {kinds}, further up.")


def _complete_row(row: RecipeRow, where: str) -> None:
    if sum(map(bool, [row.algorithm, row.control_for, row.soup_of, row.ensemble_of, row.adapted_from])) != 1:
        raise UserError(
            f"{where} needs either `algorithm` or `control_for`, or one of `soup_of`, `ensemble_of` and `adapted_from`."
        )
    if row.greedy and not row.soup_of:
        raise UserError(f"{where} sets `greedy`, which goes with `soup_of`.")
    if row.parents:
        if row.hparams or row.vary or row.steps:
            raise UserError(f"{where} is made from other rows, so it takes no `hparams`, `vary` or `steps`.")
        row.algorithm = lineage.SOUP if row.soup_of else lineage.ENSEMBLE if row.ensemble_of else lineage.ADAPTED
        kind = {lineage.SOUP: "Greedy soup of" if row.greedy else "Soup of", lineage.ENSEMBLE: "Ensemble of"}
        row.label = row.label or f"{kind.get(row.algorithm, 'T3A on')} {' and '.join(row.parents)}"
    if row.control_for is not None and row != RecipeRow(row.label, control_for=row.control_for):
        raise UserError(f"{where} is a control, which copies its settings: it takes only `control_for` and `label`.")
    if "split" in row.hparams:
        raise UserError(f"{where} sets `split`, but a table has one split. Set it for the recipe or the table.")
    row.label = row.label or row.algorithm or f"ERM matched to {row.control_for}"
    row.algorithm = row.algorithm or "ERM"


def _check_keys(content: Any, kind: type[Struct], where: str) -> None:
    """msgspec would refuse an unknown key too, but without the nearest known one, and a date without its name."""
    if not isinstance(content, dict):
        return
    known = [key for key in kind.__struct_fields__ if key != "name"]
    for key in content.keys() - set(known):
        advice = "Hyperparameters go under `hparams`, and the recipe's own keys above its first [section]."
        raise UnknownName(f"key in {where}", key, known, advice)
    for name, value in content["hparams"].items() if isinstance(content.get("hparams"), dict) else ():
        if not isinstance(value, _Value | list):
            raise UserError(f"the hyperparameter {name} in {where} cannot be a {type(value).__name__}. Is it text?")
