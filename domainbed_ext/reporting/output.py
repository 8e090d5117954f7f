"""Prints a report, and writes it in the formats that were asked for. It replaces no file but an earlier report."""

import re
from dataclasses import dataclass
from pathlib import Path

from domainbed_ext.errors import UserError
from domainbed_ext.reporting.render import latex, text
from domainbed_ext.reporting.tables.note import ESSENTIAL, NoteKind
from domainbed_ext.reporting.tables.table import Report
from domainbed_ext.runs.storage import outputs
from domainbed_ext.utils import files, log
from domainbed_ext.utils.options import option

_SUFFIXES = {"text": ".txt", "latex": ".tex", "markdown": ".md", "csv": ".csv", "html": ".html"}
_MAX_CHARACTERS_READ = 10**7
# How the reports of each release, and DomainBed's, begin. Markdown has no such start.
_REPORT_START = re.compile(
    r"Total records: \d+\n"
    r"|\\documentclass\{article\}\n(?:\\.*\n){3,9}% Total records: \d+\n"
    r"|% Needs \\usepackage\{booktabs,graphicx\}"
    r"|table,protocol,selection,row,"
    r"|<!doctype html>(?s:.{,300})<title>Results of "
)
_MARKDOWN_LEAD = re.compile(r"Left out, [\d,]+ .*|## (?:.*; dataset: |.*; summary of |.*, model selection method: ).*")
_MARKDOWN_BODY = re.compile(r"(?:\| Algorithm |Table: |- |    |To fill the |.*(?:recommend|on all domains:))(?s:.*)")


@dataclass
class OutputOptions:
    """The files to write, and the notes to put under their tables."""

    text: bool | None = option(None, "Write results.txt. `collect_results` does so if no other format is chosen.")
    latex: bool = option(False, "Write results.tex, a whole document.")
    markdown: bool = option(False, "Write results.md.")
    csv: bool = option(False, "Write results.csv, with a line for each cell.")
    html: bool = option(False, "Write results.html, a page with training curves and the state of the jobs.")
    fragment: bool = option(False, "With `latex`, write only the table environments, to results_fragment.tex.")
    output: Path | None = option(
        None, "The file to write, in place of results.* in the sweep's folder. Its suffix can choose the format."
    )
    notes: bool = option(True, "The notes under the tables. Without them, warnings are printed apart.")
    all_notes: bool = option(False, "Also give the details, such as the data's fingerprint and the test sizes.")

    def __post_init__(self) -> None:
        if self.output is not None:
            self._follow_suffix(self.output)
        if self.fragment and not self.latex:
            raise UserError("--fragment goes with --latex.")
        if self.all_notes and not self.notes:
            raise UserError("--all_notes contradicts --no_notes. Give one of them.")
        if self.text is None or self.output:
            self.text = self.text or not self._formats

    @property
    def _formats(self) -> list[str]:
        return [name for name in _SUFFIXES if getattr(self, name)]

    def _follow_suffix(self, output: Path) -> None:
        """Chooses the format that the file's suffix names, unless the flags have chosen others."""
        if output.is_dir():
            raise UserError(f"--output {output} is a folder. Give the name of a file.")
        allowed = {_SUFFIXES[name]: name for name in self._formats or _SUFFIXES}
        if output.suffix.lower() in allowed:
            setattr(self, allowed[output.suffix.lower()], True)
        elif output.suffix:
            raise UserError(f"--output {output} must end in {' or '.join(allowed)}, or have no suffix.")

    def paths(self, default_stem: Path) -> dict[str, Path]:
        """Returns the file of each format that is to be written. Raises if one would replace a file of the user's."""
        paths = {}
        for name in self._formats:
            suffix = _SUFFIXES[name]
            if self.output:
                paths[name] = self.output if self.output.suffix.lower() == suffix else self.output.with_suffix(suffix)
            else:
                paths[name] = Path(f"{default_stem}{'_fragment' if name == 'latex' and self.fragment else ''}{suffix}")
        outputs.check(paths.values())
        for path in paths.values():
            if path.exists() and not _is_a_report(path):
                raise UserError(f"{path} is no file of collect_results, and would be lost. Name another with --output.")
        return paths


def _is_a_report(path: Path) -> bool:
    """Says whether a file is empty, or holds tables that collect_results or DomainBed's has written."""
    with path.open(encoding="utf-8", errors="replace") as file:
        content = file.read(_MAX_CHARACTERS_READ).strip()
    if not content or _REPORT_START.match(f"{content}\n"):
        return True
    first, *blocks = content.split("\n\n")
    has_only_our_blocks = all(_MARKDOWN_LEAD.fullmatch(block) or _MARKDOWN_BODY.fullmatch(block) for block in blocks)
    return bool(_MARKDOWN_LEAD.fullmatch(first)) and has_only_our_blocks


def write_report(report: Report, options: OutputOptions, paths: dict[str, Path]) -> None:
    """Writes the file of each format in `paths`, and prints all of them but the page."""
    if options.notes:
        # The CSV and the page have room for the details, so they always carry them.
        complete = report
        printed = report if options.all_notes else report.keeping_notes({*ESSENTIAL, NoteKind.PROTOCOL})
    else:
        _warn_in_place_of_notes(report)
        complete = printed = report.without_notes()

    contents = {}
    if options.text:
        contents["text"] = text.as_text(printed)
    if options.fragment:
        contents["latex"] = latex.as_fragment(printed, options.output.stem if options.output else "")
    elif options.latex:
        contents["latex"] = latex.as_document(printed)
    if options.markdown:
        contents["markdown"] = text.as_markdown(printed)
    if options.csv:
        from domainbed_ext.reporting.render import frame  # pandas is slow to import

        contents["csv"] = frame.as_csv(complete)
    for name, content in contents.items():
        log.info(content.removesuffix("\n"))
        try:
            files.write_text(paths[name], content)
        except OSError as error:
            # A colleague's sweep may be read-only, and its tables are printed all the same.
            if options.output:
                raise
            log.warn(f"{paths[name]} was not written: {error.strerror}.")
    if options.html:
        from domainbed_ext.reporting.render import page  # Matplotlib is slow to import

        files.write_text(paths["html"], page.as_page(complete, paths["html"].parent))
        log.info(f"Wrote {paths['html']}")

    names_runs_left_out = options.text or options.markdown or (options.latex and not options.fragment)
    if not names_runs_left_out:
        for line in text.left_out_lines(report):
            log.warn(line)


def _warn_in_place_of_notes(report: Report) -> None:
    """Logs what the reader of a table without notes must still be told."""
    for table in report.tables:
        for note in table.notes:
            if note.kind in ESSENTIAL:
                log.warn(f"{table.title}: {note.body}")
        for closing in table.closings:
            log.warn(" ".join([f"{table.title}:", closing.text, *closing.commands]))
