"""Writes the reference part of docs/api.md from the docstrings: python docs/fill_api.py"""

import inspect
import pydoc
import re
from pathlib import Path
from typing import Any

import docstring_parser

PAGE = Path(__file__).with_name("api.md")
MARK = "<!-- docs/fill_api.py writes the rest of this page from the docstrings. -->"
SECTIONS = {
    "Training and sweeps": [
        "train",
        "training.session.TrainResult",
        "sweep",
        "sweeping.launching.SweepResult",
        "sweeping.result.Cost",
    ],
    "Tables and figures": ["collect_results", "collect", "list_top_hparams", "plot"],
    "Trained models": [
        "predict",
        "evaluate",
        "calibrate",
        "inference.calibration.Calibration",
        "inspect_site",
        "export",
        "load_model",
        "inference.model.TrainedModel",
    ],
    "Data": ["download", "inspect_data", "inspection.DataInspection", "cache", "api.cache.CacheContents"],
    "DomainBed": ["register", "upstream"],
    "Algorithms": [
        "algorithms.Algorithm",
        "algorithms.BatchedAlgorithm",
        "algorithms.ERM",
        "algorithms.traits.AlgorithmTraits",
        "algorithms.register_algorithm",
        "algorithms.descend",
        "hparam.Hparam",
        "networks.Featurizer",
        "networks.Classifier",
    ],
    "Datasets, metrics, hooks and launchers": [
        "datasets.register_dataset",
        "datasets.Benchmark",
        "datasets.ImageDataset",
        "datasets.MultipleDomainDataset",
        "metrics.register_metric",
        "metrics.Predictions",
        "hooks.register_hook",
        "hooks.Hook",
        "hooks.Trainer",
        "command_launchers.register_launcher",
        "command_launchers.Launcher",
    ],
}
NAMES = [f"domainbed_ext.{name}" for names in SECTIONS.values() for name in names]


def filled(page: str) -> str:
    """Returns the page with its reference part written anew."""
    blocks = [page.partition(MARK)[0].rstrip(), MARK]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names:
            blocks += _entry(name, pydoc.locate(f"domainbed_ext.{name}"))
    return "\n\n".join(block for block in blocks if block) + "\n"


def _entry(name: str, documented: Any) -> list[str]:
    docstring = docstring_parser.parse(inspect.getdoc(documented) or "", docstring_parser.Style.GOOGLE)
    is_class = inspect.isclass(documented)
    blocks = [f"### `{name}{'' if is_class else _positional(documented)}`", (docstring.description or "").strip()]
    parameters = {} if is_class else inspect.signature(documented).parameters
    rows = [(entry.arg_name, _with_default(entry, parameters.get(entry.arg_name))) for entry in docstring.params]
    if name == "collect":
        rows = []  # They are those of collect_results.
    if is_class:
        rows += _methods(documented)
    blocks.append(_table("Member" if is_class else "Argument", rows))
    if docstring.returns:
        blocks.append(f"**Returns:** {_one_line(docstring.returns.description)}")
    blocks += [f"**Raises `{error.type_name}`:** {_one_line(error.description)}" for error in docstring.raises]
    blocks += [f"```pycon\n{example.description}\n```" for example in docstring.examples]
    return blocks


def _positional(function: Any) -> str:
    """Returns the function's positional parameters in parentheses, with "..." if it also has keywords."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(names) < len(parameters):
        names.append("...")
    return f"({', '.join(names)})"


def _with_default(entry: Any, parameter: inspect.Parameter | None) -> str:
    text = _one_line(entry.description)
    if parameter is None or parameter.default is False or parameter.default in (parameter.empty, None, [], (), {}):
        return text
    return f"{text} The default is `{parameter.default!r}`."


def _methods(documented: type) -> list[tuple[str, str]]:
    """Returns the name and the summary of each public method and property that the class itself documents."""
    rows = []
    for name, member in vars(documented).items():
        is_method = inspect.isroutine(member)
        if not name.startswith("_") and (is_method or isinstance(member, property)) and member.__doc__:
            label = name + _positional(getattr(documented, name)) if callable(getattr(documented, name)) else name
            rows.append((label, _one_line(member.__doc__.strip().split("\n\n")[0])))
    return rows


def _table(heading: str, rows: list[tuple[str, str]]) -> str:
    if not rows:
        return ""
    lines = [f"| `{name}` | {text} |" for name, text in rows]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *lines])


def _one_line(text: str | None) -> str:
    return re.sub(r"\s+", " ", text or "").strip().replace("|", "\\|")


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
