"""Reads a DomainBed checkout's source, to find the hyperparameters that only its own networks or loop would read."""

import ast
import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from torch import nn


class CheckoutSource:
    """Holds the source of a checkout's package, without its registry and its tests. Import its algorithms first.

    Definitions are matched by their bare names, so code may seem to reach more than it does.
    """

    def __init__(self, package: Path) -> None:
        self._definitions: dict[str, list[ast.AST]] = defaultdict(list)
        self._outside_algorithms: list[ast.AST] = []
        for path in package.rglob("*.py"):
            parts = path.relative_to(package).with_suffix("").parts
            if parts[0] in ("hparams_registry", "test"):
                continue
            try:
                with warnings.catch_warnings(action="ignore"):
                    module = ast.parse(path.read_bytes())
            except SyntaxError:  # no algorithm can have imported it
                continue
            if ".".join((package.name, *parts)).removesuffix(".__init__") in sys.modules:
                self._add_definitions(module)
            if parts[0] != "algorithms":
                self._outside_algorithms.append(module)

    def _add_definitions(self, module: ast.Module) -> None:
        for statement in module.body:
            if isinstance(statement, ast.ClassDef | ast.FunctionDef):
                self._definitions[statement.name].append(statement)
            elif isinstance(statement, ast.Assign):
                self._definitions[ast.unparse(statement.targets[0])].append(statement.value)
            elif isinstance(statement, ast.ImportFrom):
                for alias in statement.names:
                    self._definitions[alias.asname or alias.name].append(ast.Name(alias.name))

    def reached_from(self, name: str, replaced: Collection[str] = ()) -> set[str]:
        """Returns the names that a definition uses, however indirectly. It does not enter those that are `replaced`."""
        reached, pending = {name}, [name]
        while pending:
            for node in _nodes(self._definitions.get(pending.pop(), [])):
                used = _name_in(node)
                if used and used not in reached:
                    reached.add(used)
                    if used not in replaced:
                        pending.append(used)
        return reached

    def gives_a_network(self, algorithm: str, featurizers: Collection[str]) -> bool:
        """Says whether a class's constructor always passes a featurizer more than a shape and the hyperparameters."""
        constructors = [
            node for node in _nodes(self._definitions[algorithm]) if getattr(node, "name", "") == "__init__"
        ]
        assignments = [line for node in constructors for line in ast.iter_child_nodes(node) if type(line) is ast.Assign]
        calls = [node for node in _nodes(assignments) if isinstance(node, ast.Call)]
        return any(_name_in(call.func) in featurizers and len(call.args) + len(call.keywords) > 2 for call in calls)

    def hparams_read_by(self, names: Iterable[str]) -> set[str]:
        """Returns the names that these definitions may look up in the hyperparameters."""
        return _hparam_names(tree for name in names for tree in self._definitions.get(name, []))

    def hparams_read_outside_algorithms(self) -> set[str]:
        """Returns the names that the networks, the datasets or the loop may look up in the hyperparameters."""
        return _hparam_names(self._outside_algorithms)


def _nodes(trees: Iterable[ast.AST]) -> list[ast.AST]:
    return [node for tree in trees for node in ast.walk(tree)]


def _name_in(node: ast.AST) -> str | None:
    """Returns the name by which a node may refer to a definition. A module's `.train()` is not the loop's `train`."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and not hasattr(nn.Module, node.attr):
        return node.attr
    return None


def _hparam_names(trees: Iterable[ast.AST]) -> set[str]:
    """Returns all text constants, and each `name` of an `hparams.name`."""
    names = set()
    for node in _nodes(trees):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
        elif isinstance(node, ast.Attribute) and _name_in(node.value) == "hparams":
            names.add(node.attr)
    return names
