"""Finds the held-out domains that a user names."""

from collections.abc import Sequence
from dataclasses import dataclass

from domainbed_ext.datasets.index import name_key
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.utils.text import visible


@dataclass(frozen=True)
class DomainList:
    """A dataset's domains in the order of their numbers. Tables show the title and the short names."""

    title: str
    names: list[str]
    short_names: list[str]
    # Advice for data with one domain, in case the user meant it to have several.
    why_one_domain: str = ""

    def resolve_targets(self, given: Sequence[int | str]) -> list[int]:
        """Returns the numbers of the held-out domains that a user has named, and checks them."""
        if len(self.names) == 1:  # whatever the name, that one domain cannot be held out
            return self.check_targets([0] * len(given))
        return self.check_targets([resolve_domain(each, self.names, self.short_names, self.title) for each in given])

    def check_targets(self, envs: Sequence[int]) -> list[int]:
        """Returns these numbers of held-out domains, and raises unless they exist and leave one to train on."""
        if envs and len(self.names) == 1:
            sentences = [
                f"{self.title} has one domain, {self.names[0]}, so none can be held out.",
                self.why_one_domain,
                "To train on it all the same, run train without --test_envs.",
            ]
            raise UserError(" ".join(filter(None, sentences)))
        for env in envs:
            resolve_domain(f"index:{env}", self.names, self.short_names, self.title)
        if len(set(envs)) < len(envs):
            raise UserError(f"--test_envs names a domain twice: {' '.join(self.names[env] for env in envs)}.")
        if len(envs) == len(self.names):
            raise UserError(f"--test_envs holds out all of {self.title}'s domains, and leaves none to train on.")
        return list(envs)


def resolve_domain(given: int | str, names: Sequence[str], short_names: Sequence[str], dataset: str) -> int:
    """Returns the number of a domain that is given by its number, its full name or its short name.

    A number that is another domain's name is refused. `name:1` and `index:1` say which is meant.
    """
    kind, _, text = visible(str(given)).partition(":")
    if kind not in ("name", "index") or not text:
        kind, text = "", visible(str(given))
    by_name = None if kind == "index" else _domain_named(text, names, short_names)
    may_be_index = kind != "name" and _is_number(text)
    if may_be_index and 0 <= int(text) < len(names):
        if by_name is not None and by_name != int(text):
            raise UserError(
                f"{text} could mean two domains of {dataset}. Write name:{text} for the one named {names[by_name]!r}, "
                f"or index:{text} for the one named {names[int(text)]!r}, which has that number."
            )
        return int(text)
    if by_name is not None:
        return by_name
    if may_be_index:
        listing = ", ".join(f"{env} ({name})" for env, name in enumerate(names))
        raise UserError(f"{dataset} has no domain {text}. Its domains are {listing}.")
    raise UnknownName(f"domain of {dataset}", text, names)


def _domain_named(text: str, names: Sequence[str], short_names: Sequence[str]) -> int | None:
    """Returns the domain with this name. A full name wins over a short one, and an exact spelling over another."""
    by_name = {name_key(name): env for env, name in enumerate(short_names)}
    by_name |= {name_key(name): env for env, name in enumerate(names)}
    by_name |= {visible(name): env for env, name in enumerate(names)}
    if text in by_name:
        return by_name[text]
    # name_key would drop a number's minus sign, and would tell 1 from 01.
    if _is_number(text):
        return next((env for env, name in enumerate(names) if _is_number(name) and int(name) == int(text)), None)
    return by_name.get(name_key(text))


def _is_number(text: str) -> bool:
    return text.removeprefix("-").isdecimal()
