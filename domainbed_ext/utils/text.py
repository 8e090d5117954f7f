"""Text that a person may have typed or edited."""

import re
import unicodedata
from pathlib import Path

from domainbed_ext.errors import UserError

# What a terminal obeys, or what breaks or reorders a line.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def read_typed_text(path: Path, encoding: str = "utf-8", advice: str = "", newline: str | None = None) -> str:
    """A text file that a person may have edited. `advice` says how to name another encoding."""
    try:
        with path.open(encoding=encoding, newline=newline) as file:
            return file.read().removeprefix("\ufeff")
    except UnicodeError as error:
        place = f" (byte {error.start})" if isinstance(error, UnicodeDecodeError) else ""
        raise UserError(f"{path} is not {encoding.upper()} text{place}. Save it as UTF-8. {advice}".strip()) from None
    except LookupError:
        raise UserError(f"Unknown encoding {encoding!r}. Usual ones are utf-8, utf-16, cp1252 and cp932.") from None


def visible(text: str, keep: str = "") -> str:
    """With its control characters spelled as escapes, but for those to `keep`."""
    return _CONTROLS.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def typing_advice(text: str) -> str:
    """For a file that does not parse: what editors and word processors put in unseen."""
    for number, line in enumerate(text.splitlines(), 1):
        if found := re.search("[\x00\u00a0\u200b\ufeff\u2018\u2019\u201c\u201d\u2212]", line.partition("#")[0]):
            name = unicodedata.name(found[0], "NUL").lower()
            return f" Line {number} has a {name}: save it as plain UTF-8, with ordinary quotes, spaces and hyphens."
        if line.startswith("```"):
            return f" Line {number} is Markdown's fence around code: remove it."
        if re.search(r'"[^"]*\\[A-Za-z]', line):
            return f" Line {number} has a backslash in double quotes: write a Windows path in single quotes, or with /."
    return ""
