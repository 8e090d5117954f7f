"""Train one algorithm with some domains held out. Run again, it resumes."""

import argparse
import sys
from collections.abc import Sequence

from domainbed_ext import api
from domainbed_ext.runs.arguments import TASKS
from domainbed_ext.scripts import common


def make_parser() -> argparse.ArgumentParser:
    parser = common.make_parser("train", __doc__)
    add = parser.add_argument
    add("--data_dir")
    add("--dataset")
    add("--algorithm")
    add("--task", choices=TASKS)
    common.add_hparams(parser)
    add("--hparams_seed", type=int, help="0 for the defaults, else a sample of the random search")
    add("--trial_seed", type=int, help="seeds the split and the sample")
    add("--seed", type=int, help="seeds everything else")
    add("--steps", type=int, help="default: the algorithm's on this dataset")
    add("--checkpoint_freq", type=int, help="steps between evaluations; default: the dataset's")
    add(
        "--test_envs",
        "--test_env",
        nargs="*",
        help="held-out domains, by number or name; give none to train on all",
    )
    add("--output_dir")
    add("--holdout_fraction", type=float, help="share of each domain for validation")
    add("--uda_holdout_fraction", type=float, help="share of the target that domain adaptation sees unlabeled")
    add("--skip_model_save", action="store_true")
    add("--save_model_every_checkpoint", action="store_true")
    add("--init_from", metavar="RUN", help="continue from this run's model, head included")
    add("--stop_after", type=int, metavar="STEP", help="pause at the first checkpoint from this step on")
    add("--parents", nargs="+", help="for a recipe's derived row: the folders beside this run's that it is made from")
    common.add_run_flags(parser)
    return parser


def _train(options: argparse.Namespace) -> None:
    api.train(**vars(options))


def main(argv: Sequence[str] | None = None) -> int:
    return common.run(make_parser, _train, argv)


if __name__ == "__main__":
    sys.exit(main())
