"""Digests of the user's own code behind an algorithm or a dataset, so that an edit is noticed."""

import ast
import hashlib
import importlib.util
import inspect
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

_STAMP = "_source_digest"
_LIBRARIES = ("domainbed_ext", "torch", *sys.stdlib_module_names)


class PluginCode(msgspec.Struct, frozen=True):
    # Of the files that define the classes. It is all that format 2 recorded.
    digest: str | None = None
    # By name: those modules, the user's modules that they import, and the classes of a notebook or a script.
    modules: dict[str, str] = {}

    def edits_since(self, earlier: "PluginCode") -> list[str]:
        """The names of what has changed. None where the earlier run did not record it."""
        if earlier.modules:
            return sorted({name for name, _ in self.modules.items() ^ earlier.modules.items()}) if self.modules else []
        return ["its module"] * bool(self.digest and earlier.digest and self.digest != earlier.digest)


def read(*classes: type) -> PluginCode:
    own = [base for defined in classes for base in defined.__mro__ if _is_users(base)]
    files = [(base.__module__, file) for base in own if (file := _file_of(base))]
    modules = {base.__qualname__: digest for base in own if not _file_of(base) and (digest := stamp(base))}
    pending, packages = list(files), {name.partition(".")[0] for name, _ in files}
    while pending:
        name, file = pending.pop()
        if name not in modules:
            modules[name] = _digest(_content(file))
            pending += _own_imports(name, file, packages)
    return PluginCode(_digest(b"".join(_content(file) for _, file in files)) if files else None, modules)


def source_digest(*classes: type) -> str | None:
    """Changes when the user's code behind these classes is edited. None where there is none."""
    modules = read(*classes).modules
    return _digest(repr(sorted(modules.items())).encode()) if modules else None


def stamp(defined: type) -> str | None:
    """The digest of the methods of a class that has no module. It goes with the class to other processes."""
    if _STAMP not in vars(defined):
        methods = (inspect.unwrap(getattr(member, "__func__", member)) for member in vars(defined).values())
        try:
            text = "".join(inspect.getsource(method) for method in methods if inspect.isfunction(method))
        except OSError:  # typed at a prompt that keeps no source
            text = ""
        setattr(defined, _STAMP, _digest(text.encode()) if text else None)
    return vars(defined)[_STAMP]


def is_importable(definition: Any) -> bool:
    found = getattr(sys.modules.get(definition.__module__), definition.__qualname__, None)
    return definition.__module__ != "__main__" and found is definition


def _is_users(defined: type) -> bool:
    return defined.__module__.partition(".")[0] not in _LIBRARIES


def _file_of(defined: type) -> Path | None:
    file = getattr(sys.modules.get(defined.__module__), "__file__", None)
    return Path(file) if is_importable(defined) and file and Path(file).is_file() else None


def _content(file: Path) -> bytes:
    return file.read_bytes().replace(b"\r\n", b"\n")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _own_imports(module: str, file: Path, packages: set[str]) -> Iterator[tuple[str, Path]]:
    """The files that a module imports, but for installed libraries other than `packages`. Nothing is run."""
    installed = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    for name in _imported_names(module, file):
        top, *below = name.split(".")
        with suppress(ValueError):  # a module that was made in memory
            spec = None if top in _LIBRARIES else importlib.util.find_spec(top)
            folders = [Path(folder, *below) for folder in (spec and spec.submodule_search_locations) or ()]
            places = [place for folder in folders for place in (folder / "__init__.py", folder.with_suffix(".py"))]
            for place in places + ([Path(spec.origin)] if spec and spec.origin and not below else []):
                is_own = top in packages or not any(map(place.is_relative_to, installed))
                if is_own and place.suffix == ".py" and place.is_file():
                    yield name, place


def _imported_names(module: str, file: Path) -> Iterator[str]:
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    with suppress(SyntaxError, ValueError, ImportError):  # importing it will say so
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
