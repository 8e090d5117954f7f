"""Text that a person may have typed or edited."""

import re
import unicodedata
from pathlib import Path

from domainbed_ext.errors import UserError


def read_typed_text(path: Path) -> str:
    """A text file that a person may have edited."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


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
