"""Reads and shows text that a person may have typed or edited."""

import re
import unicodedata
from pathlib import Path

from domainbed_ext.errors import UserError

# Characters that a terminal obeys, or that break or reorder a line.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
# Characters that editors and word processors put in, and that look like plain ones or like nothing.
_LOOK_ALIKE = re.compile("[\x00\u00a0\u200b\ufeff\u2018\u2019\u201c\u201d\u2212]")
_BACKSLASH_IN_QUOTES = re.compile(r'"[^"]*\\[A-Za-z]')


def read_typed_text(path: Path, encoding: str = "utf-8", newline: str | None = None) -> str:
    """Returns a file's text without its byte-order mark."""
    try:
        with path.open(encoding=encoding, newline=newline) as file:
            return file.read().removeprefix("\ufeff")
    except UnicodeError as error:
        place = f" (byte {error.start})" if isinstance(error, UnicodeDecodeError) else ""
        raise UserError(f"{path} is not {encoding.upper()} text{place}. Save it as UTF-8.") from None
    except LookupError:
        raise UserError(f"Unknown encoding {encoding!r}. Usual ones are utf-8, utf-16, cp1252 and cp932.") from None


def visible(text: str, keep: str = "") -> str:
    """Returns the text with its control characters spelled as escapes, except for those in `keep`."""

    def escape(match: re.Match[str]) -> str:
        character = match[0]
        return character if character in keep else character.encode("unicode_escape").decode()

    return _CONTROL_CHARACTER.sub(escape, text)


def typing_advice(text: str) -> str:
    """Returns a sentence about a typing mistake that may be why a text does not parse, or "" if it finds none."""
    for number, line in enumerate(text.splitlines(), 1):
        look_alike = _LOOK_ALIKE.search(line.partition("#")[0])
        if look_alike:
            name = unicodedata.name(look_alike[0], "NUL").lower()
            return f" Line {number} has a {name}: save it as plain UTF-8, with ordinary quotes, spaces and hyphens."
        if line.startswith("```"):
            return f" Line {number} is Markdown's fence around code: remove it."
        if _BACKSLASH_IN_QUOTES.search(line):
            return f" Line {number} has a backslash in double quotes: write LaTeX or a Windows path in single quotes."
    return ""
