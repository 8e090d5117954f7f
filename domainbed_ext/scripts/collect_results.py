"""Print a sweep's tables, and write them into its folder."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from domainbed_ext.api import tables as api
from domainbed_ext.errors import UserError
from domainbed_ext.reporting.collect import collect
from domainbed_ext.reporting.render import latex, text_formats
from domainbed_ext.reporting.tables import cautions
from domainbed_ext.reporting.tables.presentation import COSTS, Presentation
from domainbed_ext.scripts import common
from domainbed_ext.utils import files
from domainbed_ext.utils.log import show, warn

_SUFFIXES = {"latex": "tex", "markdown": "md", "csv": "csv", "html": "html"}


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("collect_results", __doc__)
    parser.add_argument("--input_dir", type=Path, required=True)
    for name, suffix in _SUFFIXES.items():
        parser.add_argument(f"--{name}", action="store_true", help=f"write results.{suffix} in place of results.txt")
    parser.add_argument("--metric", default="accuracy", help="what selects and is tabulated, such as macro_f1")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--recipe", help="only this recipe's tables")
    which.add_argument(
        "--plain", action="store_true", help="DomainBed's tables, under all three rules, for recipes too"
    )
    add = parser.add_argument_group("for a paper").add_argument
    add("--fragment", action="store_true", help="with --latex: only the table environments, in results_fragment.tex")
    add("--no_notes", action="store_true", help="the tables alone; their warnings are printed")
    add("--baseline", metavar="ROW", help="give each row's paired difference from this one")
    add("--rows", nargs="+", default=[], metavar="ROW", help="only these, in this order")
    add("--rename", nargs=2, action="append", default=[], metavar=("ROW", "LABEL"), help="may be given several times")
    add(
        "--columns",
        nargs="+",
        default=[],
        choices=COSTS,
        help="each row's training time, peak memory, parameters or steps",
    )
    add("--replay_halving", action="store_true", help="add the rows that sweep launch --halving would have given")
    parser.add_argument("--images", type=Path, help="score the selected models on this labelled folder or manifest")
    parser.add_argument("--auto_lr", action="store_true", help=argparse.SUPPRESS)
    return parser


def _collect(options: argparse.Namespace) -> None:
    if options.auto_lr:
        raise UserError("--auto_lr belongs to DomainBed's train_autolr, which domainbed_ext does not have.")
    if options.fragment and not options.latex:
        raise UserError("--fragment goes with --latex.")
    look = Presentation(options.rows, dict(options.rename), options.baseline, options.columns, options.replay_halving)
    look.rescoring = api.rescoring(options.images, options.metric)
    report = collect(options.input_dir, options.recipe, options.plain, options.metric, look)
    stem = f"results_{options.images.resolve().stem}" if options.images else "results"
    for table in report.tables if options.no_notes else ():
        for caution in cautions.take_notes_away(table):
            warn(caution)
    for name in [name for name in _SUFFIXES if getattr(options, name)] or ["text"]:
        path = options.input_dir / f"{stem}.{_SUFFIXES.get(name, 'txt')}"
        if name == "html":
            from domainbed_ext.reporting.render import page  # matplotlib is slow to import

            files.write_text(path, page.as_html(report, options.input_dir))
            print(f"Wrote {path}", file=sys.stderr)
            continue
        if name == "latex" and options.fragment:
            path, text = path.with_stem(f"{stem}_fragment"), latex.as_fragment(report)
        else:
            text = getattr(latex if name == "latex" else text_formats, f"as_{name}")(report)
        try:
            files.write_text(path, text)
        except OSError as error:
            warn(f"{path} was not written: {error.strerror}.")
        show(text.removesuffix("\n"), sys.stdout)
        if name == "csv" or (name == "latex" and options.fragment):
            for line in text_formats.left_out_lines(report):
                warn(line)


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _collect, argv)


if __name__ == "__main__":
    sys.exit(main())
