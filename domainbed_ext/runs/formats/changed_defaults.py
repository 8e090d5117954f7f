"""The defaults that changed with format 4 of the records: what each was, and when the change makes another run.

An older run lacks the added hyperparameters, and gets their former values when it is loaded. Its identity is that of
today's run of the same command, unless one of the changes has an effect on it.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from domainbed_ext.hparam import Hparams

FORMAT_VERSION = 4


class Change(NamedTuple):
    """One hyperparameter whose default has changed."""

    former: Any
    # Whether older runs lack it.
    is_added: bool = True
    # The hyperparameter that must be on for this one to have an effect.
    needs: str | None = None
    # What it does to a run, if it depends on the data whether it does anything. A header lists those that are `acting`.
    effect: str | None = None


CHANGES = {
    "class_balanced": Change(False, is_added=False, effect="the sources' unequal classes are balanced"),
    # This is an argument, and part of the identity of derived runs alone.
    "metric": Change("accuracy", is_added=False, effect="balanced accuracy selects among the parents"),
    "aug_preset": Change("domainbed", needs="data_augmentation"),
    "find_copies": Change(False, effect="copies of an image stay on one side of the split"),
    "inherit_split": Change(False, effect="the split respects the images that the starting model has seen"),
}
# An earlier run with `--init_from` is no update, and keeps its behaviour: see `older_runs.is_update`.
UPDATES = "--init_from keeps the parent's algorithm and sources, and keeps the parent unless a checkpoint beats it"
ADDED = {name: change.former for name, change in CHANGES.items() if change.is_added}
DECIDED_BY_DATA = frozenset(name for name, change in CHANGES.items() if change.effect)
_NEEDS = {name: change.needs for name, change in CHANGES.items() if change.needs}


def switched_off(hparams: Hparams) -> list[str]:
    """Returns the names that have no effect, because what they need is off."""
    return [name for name, needed in _NEEDS.items() if not hparams.get(needed)]


def as_formerly_written(values: Hparams, chosen: Collection[str]) -> Hparams:
    """Returns a setting's values as an older run would have them, as far as no change shows in them."""
    values = dict(values)
    for name in CHANGES.keys() & values.keys():
        change = CHANGES[name]
        is_unchanged = name not in chosen if change.effect else values[name] == change.former
        if is_unchanged and change.is_added:
            del values[name]
        elif is_unchanged:
            values[name] = change.former
    return values


def describe_effects(acting: Collection[str], acted: Collection[str]) -> list[str]:
    """Returns a phrase for each name that acts on only one of a run and an earlier one."""
    phrases = []
    for name, change in CHANGES.items():
        if name in acting and name not in acted:
            phrases.append(f'{change.effect} ("{name}")')
        elif name in acted and name not in acting:
            phrases.append(f'"{name}" has no effect, and it had one')
    return phrases
