"""Lets a run that another release began go on with the defaults and the split that it had."""

from contextlib import suppress
from pathlib import Path

from domainbed_ext.errors import Damaged
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.formats import changed_defaults, migrate
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.settings import INCIDENTAL
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.version import __version__

# Today the defaults of these follow from the data.
_HOW_DATA_IS_READ = ("split", "domain_column", "split_column", "group_column")


def is_older(header: RunHeader) -> bool:
    """Returns whether another release of this package began the run."""
    return not header.is_foreign and (header.info.older_defaults or header.info.package_version != __version__)


def header_in_output_dir(args: TrainArgs) -> RunHeader | None:
    """Returns the header of the run that the output folder holds, if it is ours and has this algorithm and dataset."""
    with suppress(Damaged):
        header = run_folder.read_header(Path(args.output_dir))
        if header and not header.is_foreign and _command_of(args)[:2] == _command_of(header.args)[:2]:
            return header
    return None


def find(args: TrainArgs) -> RunHeader | None:
    """Returns the header of the older run that these arguments would resume, if there is one."""
    header = header_in_output_dir(args)
    return header if header and is_older(header) else None


def is_update(args: TrainArgs) -> bool:
    """Returns whether the run updates a parent. One that began before there were updates only starts from it."""
    earlier = header_in_output_dir(args) if args.init_from else None
    if earlier and earlier.args.init_from:
        return earlier.info.init_from is not None and earlier.info.init_from.is_update
    return bool(args.init_from)


def is_same_command(args: TrainArgs, other: TrainArgs) -> bool:
    """Returns whether two runs were given the same algorithm, dataset and hyperparameters."""
    return _command_of(args) == _command_of(other)


def _command_of(args: TrainArgs) -> tuple[object, ...]:
    overrides = {name: value for name, value in args.overrides.items() if name not in INCIDENTAL}
    return args.algorithm, args.dataset, overrides


def former_overrides(header: RunHeader) -> Hparams:
    """Returns the hyperparameters to give, beside a stored run's own, so that a new run has its defaults."""
    if not header.info.older_defaults or header.is_foreign or header.args.dataset not in ("ImageFolder", "Manifest"):
        return {}
    names = {*changed_defaults.CHANGES, *_HOW_DATA_IS_READ} - set(changed_defaults.switched_off(header.hparams))
    return {name: value for name, value in header.hparams.items() if name in names}


def data_overrides(args: TrainArgs, older: RunHeader | None) -> Hparams:
    """Returns the given hyperparameters, on top of those with which an older run has read its data."""
    recorded = older.hparams if older else {}
    return {name: recorded[name] for name in _HOW_DATA_IS_READ if name in recorded} | args.overrides


def as_started(args: TrainArgs, hparams: Hparams, older: RunHeader) -> Hparams:
    """Returns the hyperparameters with the older run's defaults. For another command, only with the known changes."""
    kept = changed_defaults.CHANGES.keys() - args.overrides.keys() - older.args.overrides.keys()
    if is_same_command(args, older.args):
        kept |= older.hparams.keys() - INCIDENTAL
    hparams = hparams | {name: value for name, value in older.hparams.items() if name in kept}
    return migrate.as_started(hparams, older.hparams)
