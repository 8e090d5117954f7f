"""Users' names stay text in every format."""

import re
import unicodedata
from typing import Any

from domainbed_ext import files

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
    """A name that is not UTF-8 holds surrogates, which no library for text takes."""
    return files.encoded(value).decode() if isinstance(value, str) else value


def latex(text: str) -> str:
    """Characters that pdflatex has no glyph for are spelled as their code points."""

    def one(character: str) -> str:
        if character in _LATEX:
            return _LATEX[character]
        if " " <= character <= "~" or _LATIN_LETTERS.match(character):
            return character
        return f"{{[}}U+{ord(character):04X}{{]}}"

    escaped = "".join(map(one, unicodedata.normalize("NFC", readable(text))))
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # -- and ,, are ligatures


def markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$#~])", r"\\\1", " ".join(text.splitlines()))


def spreadsheet(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
