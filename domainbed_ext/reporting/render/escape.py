"""Escapes users' names, so that they stay text in every format."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from domainbed_ext.utils import files
from domainbed_ext.utils.text import visible

# Many papers' templates keep TeX's default fonts, of which only the typewriter has a straight double quote.
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\symbol{34}}", "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " ", "\t": " ",
    **{character: "\\" + character for character in "&%$#_{}"},
}  # fmt: skip
# The letters beyond ASCII that pdflatex's T1 fonts have.
_LATIN_LETTERS = re.compile("[À-ÖØ-öø-ĥĨ-ķĹ-ľŁ-ňŊ-ťŨ-ž]")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def readable(value: Any) -> Any:
    """Returns a string with its control characters and its bytes that are not UTF-8 spelled out, or any other value."""
    return visible(files.encoded(value).decode()) if isinstance(value, str) else value


def latex(text: str) -> str:
    """Escapes text for LaTeX. A character that pdflatex has no glyph for is spelled as its code point."""
    composed = unicodedata.normalize("NFC", files.encoded(text).decode())
    escaped = "".join(map(_latex_character, composed))
    # TeX would join -- and ,, into ligatures.
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)


def _latex_character(character: str) -> str:
    if character in _LATEX_ESCAPES:
        return _LATEX_ESCAPES[character]
    if " " <= character <= "~" or _LATIN_LETTERS.match(character):
        return character
    return f"{{[}}U+{ord(character):04X}{{]}}"


def markdown(text: str) -> str:
    """Escapes text for Markdown, and puts it on one line."""
    one_line = visible(" ".join(text.splitlines()), keep="\t")
    return re.sub(r"([\\`*_\[\]<>|&$#~])", r"\\\1", one_line)


def spreadsheet(value: object) -> object:
    """Puts a quote before a string that a spreadsheet would otherwise run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def csv_line(cells: Iterable[object]) -> str:
    """Returns one line of CSV, which ends in a line feed."""
    line = io.StringIO()
    # The writer quotes a cell only for the characters of its own line ending, so that must hold both of them.
    csv.writer(line, lineterminator="\r\n").writerow(cells)
    return line.getvalue().removesuffix("\r\n") + "\n"
