"""Checks the keywords of the functions that are not yet commands."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from domainbed_ext import datasets, hparam, plugins
from domainbed_ext.errors import UnknownName, UserError

if TYPE_CHECKING:
    pass

PathLike = str | os.PathLike[str]
Names = str | Sequence[str]
Domains = int | str | Sequence[int | str]

_LISTS = ("test_envs", "plugins", "datasets", "algorithms", "recipe", "log_to", "parents")
_READING, _READING_LABELS = (
    ("path_column", "encoding", "image_root"),
    ("label_column", "domain_column", "skip_unlabeled"),
)
_FIGURES = ("curves", "tsne", "uncertainty", "lambdas")


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given)


def _keywords(arguments: dict[str, Any], *left_out: str) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in ("other", *left_out)} | arguments["other"]


def _normalized(flags: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """As the command line would give them, and with their plugins loaded. None is the default."""
    for name in flags.keys() - {*known, "split"}:
        raise UnknownName("keyword", name, [*known, "split"], "Hyperparameters go in `hparams`.")
    given: dict[str, Any] = {}
    for name, value in flags.items():
        if value is not None and name in _LISTS:
            items = value if isinstance(value, list | tuple | range) else [value]
            given[name] = [_plain(item) for item in items]
        elif value is not None:
            given[name] = _plain(value)
    if isinstance(given.get("hparams"), dict):
        try:
            given["hparams"] = json.dumps(given["hparams"], sort_keys=True, default=_json) if given["hparams"] else None
        except TypeError as error:
            raise UserError(f"`hparams` holds {error}, which is no number, text or list.") from None
    if "hparams" in given or "split" in given:
        given["hparams"] = hparam.with_split(given.get("hparams"), given.pop("split", None))
    plugins.load(given.get("plugins", []))
    return {
        name: value
        for name, value in given.items()
        if value is not None and (value or name not in ("plugins", "log_to"))
    }


def _plain(value: Any) -> Any:
    """A class is registered, and stands for its name."""
    if isinstance(value, type) and issubclass(value, datasets.MultipleDomainDataset):
        return datasets.register_dataset(value).__name__
    if isinstance(value, type):
        from domainbed_ext import algorithms

        return algorithms.register_algorithm(value).__name__
    return os.fspath(value) if isinstance(value, os.PathLike) else hparam.plain(value)


def _json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(repr(value))


def _typed(make: Callable[[dict[str, Any]], Any], values: dict[str, Any]) -> Any:
    try:
        return make(values)
    except msgspec.ValidationError as error:
        raise UserError(f"A keyword has the wrong type: {error}") from None
