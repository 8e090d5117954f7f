"""Users' names stay text in every format."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from domainbed_ext.utils import files
from domainbed_ext.utils.text import visible

# Many papers' templates keep TeX's default fonts, of which only the typewriter has a straight double quote.
_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\symbol{34}}", "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " ", "\t": " ",
    **{character: "\\" + character for character in "&%$#_{}"},
}  # fmt: skip
# The letters that pdflatex's T1 fonts have.
_LATIN_LETTERS = re.compile("[À-ÖØ-öø-ĥĨ-ķĹ-ľŁ-ňŊ-ťŨ-ž]")


def readable(value: Any) -> Any:
    """A name on one line. Control characters are spelled out, as are the surrogates of a name that is not UTF-8."""
    return visible(files.encoded(value).decode()) if isinstance(value, str) else value


def latex(text: str) -> str:
    """Characters that pdflatex has no glyph for are spelled as their code points."""

    def one(character: str) -> str:
        if character in _LATEX:
            return _LATEX[character]
        if " " <= character <= "~" or _LATIN_LETTERS.match(character):
            return character
        return f"{{[}}U+{ord(character):04X}{{]}}"

    escaped = "".join(map(one, unicodedata.normalize("NFC", files.encoded(text).decode())))
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # -- and ,, are ligatures


def markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$#~])", r"\\\1", visible(" ".join(text.splitlines()), keep="\t"))


def spreadsheet(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def csv_line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    # Only the characters of the line's end are quoted, so it must hold both.
    csv.writer(line, lineterminator="\r\n").writerow(cells)
    return line.getvalue().removesuffix("\r\n") + "\n"
