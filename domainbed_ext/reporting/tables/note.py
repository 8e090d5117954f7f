"""The notes under a table. A note's kind decides where it is shown."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto


class NoteKind(IntEnum):
    """The kinds of note, in the order in which they stand under a table."""

    # Something is wrong with the runs or their data.
    WARNING = auto()
    # Nothing is wrong, but the figures would mislead a reader who did not know this.
    CAVEAT = auto()
    # One of the at most four lines that say how the figures were made.
    PROTOCOL = auto()
    # The rest, which is printed with --all_notes.
    DETAIL = auto()
    # A detail that only holds in formats with bold and underlined figures.
    LEGEND = auto()


# The user is told these even if the table is to have no notes.
ESSENTIAL = frozenset({NoteKind.WARNING, NoteKind.CAVEAT})


@dataclass(frozen=True)
class Note:
    """One line of text, which may be followed by a list of items."""

    kind: NoteKind
    text: str
    items: tuple[str, ...] = ()

    @property
    def first_line(self) -> str:
        """The text as it stands under a table."""
        return f"Warning: {self.text}" if self.kind is NoteKind.WARNING else self.text

    @property
    def body(self) -> str:
        """The text and the items, without the mark of a warning."""
        return "\n  - ".join([self.text, *self.items])

    def __str__(self) -> str:
        return "\n  - ".join([self.first_line, *self.items])


RANK_LEGEND = Note(NoteKind.LEGEND, "Of the measured rows the best is bold, and the second underlined.")


def warning(text: str, items: Iterable[str] = ()) -> Note:
    """Returns a warning. Its text follows "Warning:", so it starts in lower case."""
    return _on_single_lines(NoteKind.WARNING, text, items)


def caveat(text: str, items: Iterable[str] = ()) -> Note:
    """Returns a note that is always shown."""
    return _on_single_lines(NoteKind.CAVEAT, text, items)


def protocol_line(sentences: Iterable[str]) -> Note:
    """Returns one line of the protocol."""
    return _on_single_lines(NoteKind.PROTOCOL, " ".join(sentences), ())


def detail(text: str) -> Note:
    """Returns a note that is printed only on request."""
    return _on_single_lines(NoteKind.DETAIL, text, ())


def _on_single_lines(kind: NoteKind, text: str, items: Iterable[str]) -> Note:
    # A recipe's remark, or a user's label, may hold line breaks.
    first_line, *item_lines = (" ".join(part.splitlines()) for part in (text, *items))
    return Note(kind, first_line, tuple(item_lines))
