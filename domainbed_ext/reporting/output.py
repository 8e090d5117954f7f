"""Prints a report, and writes it into the sweep's folder in the formats that were asked for."""

from dataclasses import dataclass
from pathlib import Path

from domainbed_ext.errors import UserError
from domainbed_ext.reporting.render import latex, text
from domainbed_ext.reporting.tables.note import ESSENTIAL, NoteKind
from domainbed_ext.reporting.tables.table import Report
from domainbed_ext.runs.storage import outputs
from domainbed_ext.utils import files, log
from domainbed_ext.utils.options import option


@dataclass
class OutputOptions:
    """The files to write, and the notes to put under their tables."""

    text: bool | None = option(None, "Write results.txt. `collect_results` does so if no other format is chosen.")
    latex: bool = option(False, "Write results.tex, a whole document.")
    markdown: bool = option(False, "Write results.md.")
    csv: bool = option(False, "Write results.csv, with a line for each cell.")
    html: bool = option(False, "Write results.html, a page with training curves and the state of the jobs.")
    fragment: bool = option(False, "With `latex`, write only the table environments, to results_fragment.tex.")
    notes: bool = option(True, "The notes under the tables. Without them, warnings are printed apart.")
    all_notes: bool = option(False, "Also give the details, such as the data's fingerprint and the test sizes.")

    def __post_init__(self) -> None:
        if self.fragment and not self.latex:
            raise UserError("--fragment goes with --latex.")
        if self.all_notes and not self.notes:
            raise UserError("--all_notes contradicts --no_notes. Give one of them.")
        if self.text is None:
            self.text = not (self.latex or self.markdown or self.csv or self.html)


def write_report(report: Report, options: OutputOptions, stem: str, images: Path | None = None) -> None:
    """Writes a file in each chosen format, and prints all of them but the page.

    The files' names start with `stem`. None may replace the runs' data, or the `images` that they were scored on.
    """
    endings = {
        ".txt": options.text,
        "_fragment.tex" if options.fragment else ".tex": options.latex,
        ".md": options.markdown,
        ".csv": options.csv,
        ".html": options.html,
    }
    folder = report.sweep.folder
    inputs = {images, *(run.header.args.data_dir for run in report.sweep.runs.values())}
    outputs.check([folder / f"{stem}{ending}" for ending, wanted in endings.items() if wanted], filter(None, inputs))

    if options.notes:
        # The CSV and the page have room for the details, so they always carry them.
        complete = report
        printed = report if options.all_notes else report.keeping_notes({*ESSENTIAL, NoteKind.PROTOCOL})
    else:
        _warn_in_place_of_notes(report)
        complete = printed = report.without_notes()

    if options.text:
        _write_and_print(folder / f"{stem}.txt", text.as_text(printed))
    if options.latex and options.fragment:
        _write_and_print(folder / f"{stem}_fragment.tex", latex.as_fragment(printed))
    elif options.latex:
        _write_and_print(folder / f"{stem}.tex", latex.as_document(printed))
    if options.markdown:
        _write_and_print(folder / f"{stem}.md", text.as_markdown(printed))
    if options.csv:
        from domainbed_ext.reporting.render import frame  # pandas is slow to import

        _write_and_print(folder / f"{stem}.csv", frame.as_csv(complete))
    if options.html:
        from domainbed_ext.reporting.render import page  # Matplotlib is slow to import

        files.write_text(folder / f"{stem}.html", page.as_page(complete))
        log.info(f"Wrote {folder / stem}.html")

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


def _write_and_print(path: Path, content: str) -> None:
    """Prints the content even if it cannot be written, as for a colleague's sweep that is read-only."""
    try:
        files.write_text(path, content)
    except OSError as error:
        log.warn(f"{path} was not written: {error.strerror}.")
    log.info(content.removesuffix("\n"))
