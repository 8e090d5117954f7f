"""The function that trains one run."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from domainbed_ext import datasets
from domainbed_ext.api.command import SPLIT, command, merge_split
from domainbed_ext.errors import UserError
from domainbed_ext.runs import older_runs
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.utils.options import MAY_BE_EMPTY

if TYPE_CHECKING:
    from domainbed_ext.training.session import TrainResult

Domains = Annotated[list[int | str], MAY_BE_EMPTY]


@command(TrainArgs, [SPLIT])
def train(*, test_envs: Domains | None = None, test_env: Domains | None = None, **options: Any) -> "TrainResult":
    """Trains one algorithm with some domains held out. Run again, it resumes the run, or only reads a finished one.

    Args:
        test_envs: The held-out domains, by number or name. Give none to train on all domains. By default the first
            domain is held out, if there are several. With `init_from`, those that the parent held out are.

    Returns:
        The selected step, its source validation score, and the targets' scores.

    Raises:
        UserError: For bad input.
        Diverged: If a loss or a source domain's score is not finite.

    Examples:
        >>> import domainbed_ext
        >>> result = domainbed_ext.train(
        ...     dataset="DemoDigits", algorithm="VAUE", test_envs="photo", steps=3, output_dir="runs/vaue",
        ...     hparams={"batch_size": 8, "image_size": 16, "backbone": "convnet"},
        ... )
        >>> 0 <= result.scores["photo"]["accuracy"] <= 1
        True
    """
    args, parent = TrainArgs(**merge_split(options)), None
    _check_parent_data(args)
    if args.init_from:
        from domainbed_ext.training.start import inheritance  # imports torch

        args, parent = inheritance.with_parents_settings(args, options.keys())
    older_run = older_runs.find(args)
    domains = datasets.list_domains(args.dataset, args.data_dir, older_runs.data_overrides(args, older_run))
    # DomainBed's README spells the flag `--test_env`.
    targets = test_envs if test_env is None else test_env
    if targets is None and parent:
        args.test_envs = inheritance.default_targets(args, parent, domains.names)
    elif targets is None:
        args.test_envs = [0] if len(domains.names) > 1 else []
    else:
        args.test_envs = domains.resolve_targets(targets)
    args.check()
    # These import torch, which a command that is refused need not wait for.
    from domainbed_ext.training import session
    from domainbed_ext.training.start.config import RunConfig

    config = RunConfig.of(args, older_run=older_run).with_domains(domains)
    has_default_target = targets is None and config.is_own_data and bool(args.test_envs)
    return session.train_checked(replace(config, has_default_target=has_default_target))


def _check_parent_data(args: TrainArgs) -> None:
    if (args.parent_data or args.without_parent_data) and not args.init_from:
        raise UserError("--parent_data and --without_parent_data need --init_from.")
    if args.parent_data and args.without_parent_data:
        raise UserError("--parent_data contradicts --without_parent_data. Give one of them.")
    for path in args.parent_data:
        if not Path(path).expanduser().exists():
            raise UserError(f"--parent_data {path} does not exist.")
