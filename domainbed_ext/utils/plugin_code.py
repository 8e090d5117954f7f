"""Takes digests of the user's own code behind an algorithm or a dataset, so that an edit is noticed."""

import ast
import hashlib
import importlib.util
import inspect
import site
import sys
import sysconfig
import warnings
from pathlib import Path
from typing import Any

import msgspec

# The attribute in which a class that has no module keeps its digest.
_STAMP = "_source_digest"
_LIBRARIES = ("domainbed_ext", "torch", *sys.stdlib_module_names)


class PluginCode(msgspec.Struct, frozen=True):
    """The digests of the user's code behind a run.

    Attributes:
        digest: One digest of the files that define the classes. Runs of format 2 recorded nothing else.
        modules: The digests, by name, of those modules, of the user's modules that they import, and of the classes
            that a notebook or a script defines.
    """

    digest: str | None = None
    modules: dict[str, str] = {}

    def edits_since(self, earlier: "PluginCode") -> list[str]:
        """Returns the names of what has changed. The list is empty if either side has no digests to compare."""
        if self.modules and earlier.modules:
            return sorted({name for name, _ in self.modules.items() ^ earlier.modules.items()})
        if self.digest and earlier.digest and self.digest != earlier.digest:
            return ["its module"]
        return []


def read(*classes: type) -> PluginCode:
    """Returns the digests of the user's code behind these classes and their bases."""
    users_classes = [base for leaf in classes for base in leaf.__mro__ if _is_users(base)]
    files: list[tuple[str, Path]] = []
    modules: dict[str, str] = {}
    for users_class in users_classes:
        file = _file_of(users_class)
        if file is not None:
            files.append((users_class.__module__, file))
        elif digest := _methods_digest(users_class):
            modules[users_class.__qualname__] = digest

    packages = {module.partition(".")[0] for module, _ in files}
    pending = list(files)
    while pending:
        module, file = pending.pop()
        if module not in modules:
            modules[module] = _digest(_content(file))
            pending += _users_imports(module, file, packages)
    if not files:
        return PluginCode(None, modules)
    return PluginCode(_digest(b"".join(_content(file) for _, file in files)), modules)


def is_importable(definition: Any) -> bool:
    """Says whether another process would get this class or function by importing its module."""
    module = sys.modules.get(definition.__module__)
    return definition.__module__ != "__main__" and getattr(module, definition.__qualname__, None) is definition


def _is_users(definition: type) -> bool:
    return definition.__module__.partition(".")[0] not in _LIBRARIES


def _file_of(definition: type) -> Path | None:
    """Returns the file from which the class can be imported, if there is one."""
    if not is_importable(definition):
        return None
    file = getattr(sys.modules[definition.__module__], "__file__", None)
    return Path(file) if file and Path(file).is_file() else None


def _methods_digest(definition: type) -> str | None:
    """Returns the digest of a class's methods. The class keeps it, and so takes it along to other processes."""
    if _STAMP not in vars(definition):
        members = [inspect.unwrap(getattr(member, "__func__", member)) for member in vars(definition).values()]
        try:
            source = "".join(inspect.getsource(member) for member in members if inspect.isfunction(member))
        except OSError:  # it was typed at a prompt that keeps no source
            source = ""
        setattr(definition, _STAMP, _digest(source.encode()) if source else None)
    return vars(definition)[_STAMP]


def _content(file: Path) -> bytes:
    return file.read_bytes().replace(b"\r\n", b"\n")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _users_imports(module: str, file: Path, packages: set[str]) -> list[tuple[str, Path]]:
    """Returns the names and files of the modules that a module imports, without installed ones outside `packages`."""
    library_folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    imports = []
    for name in _imported_names(module, file):
        for source in _source_files(name):
            is_installed = any(source.is_relative_to(folder) for folder in library_folders)
            if not is_installed or name.partition(".")[0] in packages:
                imports.append((name, source))
    return imports


def _source_files(module: str) -> list[Path]:
    """Returns the Python files that a module's name can stand for. It imports nothing."""
    package, *submodules = module.split(".")
    if package in _LIBRARIES:
        return []
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # the module was made in memory
        return []
    if spec is None:
        return []
    candidates = []
    for folder in spec.submodule_search_locations or ():
        path = Path(folder, *submodules)
        candidates += [path / "__init__.py", path.with_suffix(".py")]
    if spec.origin and not submodules:
        candidates.append(Path(spec.origin))
    return [path for path in candidates if path.suffix == ".py" and path.is_file()]


def _imported_names(module: str, file: Path) -> list[str]:
    """Returns every dotted name that a file imports. A name after `from` is listed whether or not it is a module."""
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    names = []
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    except (SyntaxError, ValueError, ImportError):
        pass  # importing the file will report the mistake
    return names
