"""What a folder already holds, and whether this run may go on from it."""

from pathlib import Path
from typing import Any

from domainbed_ext.errors import Damaged, UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs import metrics, selection, settings, states, versions
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.identity import Identity
from domainbed_ext.training import saved_files
from domainbed_ext.training.config import RunConfig
from domainbed_ext.utils.log import warn
from domainbed_ext.utils.plugin_code import PluginCode
from domainbed_ext.version import __version__


def earlier_header(folder: Path) -> RunHeader | None:
    """From the records, or where they are lost from the resume state."""
    try:
        if header := run_folder.read_header(folder):
            return header
    except Damaged:
        # Our own unfinished records are written again. Any others are not ours to replace.
        ours = (folder / run_folder.OUTPUT).exists() and not states.has_domainbeds_log(folder)
        if not (ours or (folder / run_folder.RESUME_STATE).exists()):
            raise
    try:
        path = folder / run_folder.RESUME_STATE
        return RunHeader.from_fields(saved_files.load(path, versions.RESUME_STATE)["header"], path)
    except Damaged:
        return None


def hparams_as_started(config: RunConfig, earlier: RunHeader) -> Hparams:
    """A run that an earlier release began with the same command keeps that release's defaults."""

    def command(args: TrainArgs) -> tuple[object, ...]:
        typed = {name: value for name, value in args.overrides.items() if name not in settings.INCIDENTAL}
        return args.algorithm, args.dataset, typed

    other_release = earlier.info is not None and earlier.info.package_version != __version__
    same_command = command(config.args) == command(earlier.args)
    return settings.as_started(config.hparams, earlier.hparams, other_release and same_command)


def check_same_run(
    folder: Path, earlier: RunHeader, identity: Identity, plugin_source: PluginCode | str | None
) -> None:
    if differences := identity.differences(earlier.identity):
        raise UserError(
            f"{folder} holds another run: now {'; '.join(differences)}. Restore that, or choose another --output_dir. "
            f"That run was: {earlier.args.command()}"
        )
    if not earlier.info and not (folder / run_folder.DONE).exists():
        raise UserError(f"{folder} holds an unfinished run of DomainBed's, which cannot resume. Choose another.")
    code = plugin_source if isinstance(plugin_source, PluginCode) else PluginCode(plugin_source)
    if edits := code.edits_since(earlier.plugin_code):
        warn(f"The source of a plugin has been edited since the run in {folder} began: {', '.join(edits)}.")


def saved_state(folder: Path, header: RunHeader, frozen_digest: str | None) -> dict[str, Any] | None:
    """None where the run starts from its first step, as it does if a file that it needs is damaged."""
    path, args = folder / run_folder.RESUME_STATE, header.args
    if not path.exists():
        return None
    try:
        saved = saved_files.load(path, versions.RESUME_STATE)
        before = RunHeader.from_fields(saved["header"], path).args
        saved["records"][:0] = run_folder.read_first_records(folder, saved.get("earlier_records", 0))
        if before.metric != args.metric:
            raise UserError(f"The run in {folder} has selected by {before.metric}, so it resumes with that --metric.")
        if saved.get("frozen") != frozen_digest:
            raise UserError(f"The frozen weights are not those with which the run in {folder} began. Restore them.")
        if args.models_kept != "none":
            if before.models_kept == "none":
                raise UserError(f"The run in {folder} has kept no model, so it resumes only with --keep_models none.")
            step = selection.select_record(header, saved["records"], metrics.get_metric(args.metric))[0]["step"]
            saved_files.load(saved_files.candidate_path(folder, step), versions.MODEL)
    except Damaged as error:
        warn(f"{error} The run starts again from its first step.")
        saved_files.remove_resume_state(folder)
        return None
    return saved
