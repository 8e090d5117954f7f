"""Launch a sweep, show its status, or delete its unfinished jobs. Launching again runs only what is missing."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from domainbed_ext.errors import warn
from domainbed_ext.scripts import common
from domainbed_ext.sweeping import slurm, status
from domainbed_ext.training.arguments import TASKS, flag

_CHOOSING = ("recipe", "datasets", "algorithms", "weights_tag")
_TRAIN = (
    "data_dir", "task", "steps", "checkpoint_freq", "hparams", "holdout_fraction", "uda_holdout_fraction",
    "skip_model_save", "keep_models", "device", "plugins",
)  # fmt: skip
_SEARCH = ("n_trials", "n_hparams_from", "n_hparams", "single_test_envs", "test_envs")


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("sweep", __doc__)
    parser.add_argument("command", choices=("launch", "status", "delete_incomplete"))
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--skip_confirmation", action="store_true")

    add = parser.add_argument_group("what to run").add_argument
    add("--recipe", nargs="+", help="built-in recipes, TOML files, or `all` for both papers; other flags override it")
    add("--data_dir")
    add("--datasets", nargs="+", help="default: all image benchmarks; with a recipe, picks its tables")
    add("--algorithms", nargs="+", help="default: ERM CORAL CMCL VAUE; with a recipe, picks its rows")
    common.add_hparams(parser)
    common.add_keep_models(parser)
    common.add_device(parser)
    add("--weights_tag", help="with a recipe: other timm weights for each of its backbones, such as a1_in1k")
    add("--task", choices=TASKS)
    add("--n_trials", type=int, help="default: 3")
    add("--n_hparams_from", type=int, help="first random-search draw; default: 0, the default hyperparameters")
    add("--n_hparams", type=int, help="one past the last draw; default: 20")
    add("--single_test_envs", action="store_true", default=None, help="do not hold out pairs of domains")
    add("--test_envs", nargs="*", help="hold out just these domains, in place of each in turn")
    add("--steps", type=int)
    add("--checkpoint_freq", type=int)
    add("--holdout_fraction", type=float, help="default: 0.2")
    add("--uda_holdout_fraction", type=float)
    add("--skip_model_save", action="store_true", default=None)
    add("--seed", type=int, default=0, help="as in DomainBed it changes nothing: each job's seed comes from the job")

    add = parser.add_argument_group("where to run").add_argument
    add("--command_launcher", default="local", help="local (default), dummy, multi_gpu, slurm, or a registered one")
    add("--parallel_jobs", type=common.positive_int, help="local: jobs at a time (default 1); slurm: a cap on them")
    add("--jobs_per_gpu", type=common.positive_int, default=1, help="for multi_gpu")
    add("--slurm_partition")
    add("--slurm_account")
    add("--slurm_minutes", type=common.positive_int, default=slurm.SlurmOptions.minutes, help="time limit per attempt")
    add("--slurm_gpus", type=int, choices=(0, 1), default=slurm.SlurmOptions.gpus, help="per job; a run uses one")
    add("--slurm_cpus", type=common.positive_int, default=slurm.SlurmOptions.cpus)
    add("--slurm_memory_gb", type=common.positive_int)
    return parser


def _sweep(options: argparse.Namespace) -> int:
    if options.command == "status":
        return status.show(options.output_dir)
    from domainbed_ext.sweeping import launching
    from domainbed_ext.sweeping.request import Request

    if options.seed:
        warn("--seed changes nothing, as in DomainBed. For repeats, use --n_trials.")
    values = vars(options) | {"hparams": common.hparams_text(options), "plugins": options.plugins or None}
    given = {name: value for name, value in values.items() if value is not None}
    request = Request(
        flags=[word for name in (*_CHOOSING, *_TRAIN, *_SEARCH) if name in given for word in flag(name, given[name])],
        datasets=options.datasets,
        algorithms=options.algorithms,
        weights_tag=options.weights_tag,
        train={name: given[name] for name in _TRAIN if name in given},
        search={name: given[name] for name in _SEARCH if name in given},
    )
    if options.command == "delete_incomplete":
        return launching.delete_incomplete(request, options.recipe, options.output_dir, options.skip_confirmation)
    cluster = {name.removeprefix("slurm_"): value for name, value in vars(options).items() if name.startswith("slurm_")}
    launcher = launching.Launcher(
        options.command_launcher, options.parallel_jobs, options.jobs_per_gpu, slurm.SlurmOptions(**cluster)
    )
    return launching.launch(request, options.recipe, options.output_dir, launcher, options.skip_confirmation)


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser(), _sweep, argv)


if __name__ == "__main__":
    sys.exit(main())
