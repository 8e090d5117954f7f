"""Launch a sweep, check its cost, show its status, or delete its unfinished jobs. A launch runs what is missing."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from domainbed_ext.api import sweeps as api
from domainbed_ext.errors import EXIT_FAILED, UserError
from domainbed_ext.runs.arguments import TASKS
from domainbed_ext.scripts import common
from domainbed_ext.sweeping import launchers, status
from domainbed_ext.utils import log


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("sweep", __doc__)
    parser.add_argument("command", choices=("launch", "check", "status", "delete_incomplete"))
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--skip_confirmation", action="store_true")

    add = parser.add_argument_group("what to run").add_argument
    add("--recipe", nargs="+", help="built-in recipes, TOML files, or `all` for both papers; other flags override it")
    add("--data_dir")
    add("--datasets", nargs="+", help="default: all image benchmarks; with a recipe, picks its tables")
    add("--algorithms", nargs="+", help="default: ERM CORAL CMCL VAUE; with a recipe, picks its rows")
    common.add_hparams(parser)
    common.add_run_flags(parser)
    add("--weights_tag", help="with a recipe: other timm weights for each of its backbones, such as a1_in1k")
    add("--task", choices=TASKS)
    add("--n_trials", type=int, help="default: 3")
    add("--n_hparams_from", type=int, help="first hyperparameter sample; default: 0, the default hyperparameters")
    add("--n_hparams", type=int, help="one past the last sample; default: 20")
    add("--single_test_envs", action="store_true", default=None, help="do not hold out pairs of domains")
    add("--single_source", action="store_true", default=None, help="train on each domain alone, and test on all others")
    add(
        "--halving",
        action="store_true",
        default=None,
        help="stop each cell's worse samples early, by source validation",
    )
    add("--folds", type=int, metavar="K", help="hold out K groups of domains, in place of each domain in turn")
    add("--test_envs", nargs="*", help="hold out just these domains, in place of each in turn")
    add("--steps", type=int)
    add("--checkpoint_freq", type=int)
    add("--holdout_fraction", type=float, help="default: 0.2")
    add("--uda_holdout_fraction", type=float)
    add("--skip_model_save", action="store_true", default=None)
    add("--retrain_edited", action="store_true", help="train anew the runs of a plugin that has been edited since")
    add("--resubmit", action="store_true", help="launch again the jobs that your own launcher has queued")
    add("--seed", type=int, default=0, help="as in DomainBed it changes nothing: each job's seed comes from the job")

    add = parser.add_argument_group("where to run").add_argument
    add("--command_launcher", default="local", help="local (default), dummy, multi_gpu, slurm, or a registered one")
    for name, option in launchers.options().items():
        kind = _kind(option.type)
        how: dict[str, Any] = {"action": "store_true", "default": None} if kind is bool else {"type": kind}
        add(f"--{name}", help=option.metadata.get("help"), **how)
    return parser


def _kind(annotation: Any) -> type:
    """The plain type inside an annotation such as `Positive | None` or `Literal[0, 1]`."""
    while get_args(annotation):
        annotation = get_args(annotation)[0]
    kind = annotation if isinstance(annotation, type) else type(annotation)
    return kind if kind in (bool, int, float) else str


def _sweep(options: argparse.Namespace) -> int:
    flags = vars(options)
    command, sweep_dir = flags.pop("command"), flags.pop("output_dir")
    if command == "status":
        return status.show(sweep_dir)
    request, launcher = api.sweep_request(flags)
    from domainbed_ext.sweeping import (
        estimate,  # these import torch
        launching,  # these import torch
    )

    confirm = None if options.skip_confirmation else _confirm
    if command == "check":
        estimate.check(request, sweep_dir, launcher)
    elif command == "delete_incomplete":
        launching.delete_incomplete(request, sweep_dir, confirm)
    elif (result := launching.launch(request, sweep_dir, launcher, confirm)).summary:
        log.info(
            f"For the tables: python -m domainbed_ext.scripts.collect_results --input_dir {shlex.quote(str(sweep_dir))}"
        )
        return EXIT_FAILED if result.failed else status.exit_code(result.states)
    return 0


def _confirm() -> bool:
    try:
        agreed = input("Are you sure? (y/n) ").strip().lower().startswith("y")
    except EOFError:
        raise UserError("There is no terminal to confirm on. Add --skip_confirmation.") from None
    if not agreed:
        log.info("Nothing was done.")
    return agreed


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _sweep, argv)


if __name__ == "__main__":
    sys.exit(main())
