"""The held-out domains, as people name them."""

from collections.abc import Sequence

from domainbed_ext.datasets.index import name_key
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.utils.log import warn_once
from domainbed_ext.utils.text import visible


def resolve_domain(given: int | str, names: Sequence[str], short_names: Sequence[str], dataset: str) -> int:
    """By number, or by full or short name. Where names are numbers, `name:1` and `index:1` say which is meant."""
    by_name = {name_key(name): env for spelled in (short_names, names) for env, name in enumerate(spelled)}
    by_name |= {visible(name): env for env, name in enumerate(names)}
    kind, _, text = visible(str(given)).partition(":")
    if kind not in ("name", "index") or not text:
        kind, text = "", visible(str(given))
    # name_key drops a minus sign.
    is_number = text.removeprefix("-").isdecimal()
    named = by_name.get(text, None if is_number else by_name.get(name_key(text))) if kind != "index" else None
    if kind != "name" and is_number and 0 <= int(text) < len(names):
        if named not in (None, int(text)) and isinstance(given, str):
            warn_once(
                f"{text} is taken as the domain at index {text}, which is named {names[int(text)]!r}. Write "
                f"name:{text} for the domain named {text!r}, or index:{text} to say that the index is meant."
            )
        return int(text)
    if named is not None:
        return named
    if is_number and kind != "name":
        listing = ", ".join(f"{env} ({name})" for env, name in enumerate(names))
        raise UserError(f"{dataset} has no domain {text}. Its domains are {listing}.")
    raise UnknownName(f"domain of {dataset}", text, names)


def resolve_targets(
    given: Sequence[int | str], names: Sequence[str], short_names: Sequence[str], dataset: str
) -> list[int]:
    """At least one domain must be left to train on."""
    envs = [resolve_domain(item, names, short_names, dataset) for item in given]
    if len(set(envs)) < len(envs):
        raise UserError(f"--test_envs names a domain twice: {' '.join(map(str, given))}.")
    if len(envs) == len(names):
        raise UserError(f"--test_envs holds out all of {dataset}'s domains, and leaves none to train on.")
    return envs
