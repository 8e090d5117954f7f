"""Finds what a folder already holds, checks that it is this run, and restores its last checkpoint."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from domainbed_ext.errors import Damaged, UserError
from domainbed_ext.runs import metrics, older_runs, selection
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.formats import changed_defaults
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.identity import DataFingerprints, Identity
from domainbed_ext.runs.parent import PARENT_STEP
from domainbed_ext.runs.storage import run_folder, states
from domainbed_ext.training import saved_files
from domainbed_ext.training.checkpoint import torch_files
from domainbed_ext.training.start import fingerprints
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.training.start.run_dataset import LoadedDataset
from domainbed_ext.training.trainer import Trainer
from domainbed_ext.utils.log import warn

_MODELS = (run_folder.SELECTED_MODEL, run_folder.LAST_MODEL, "model_step*.pkl")


def earlier_header(folder: Path) -> RunHeader | None:
    """Returns the header of the run in a folder, if there is one. If its records are lost, the resume state has it."""
    state_path = folder / run_folder.RESUME_STATE
    try:
        header = run_folder.read_header(folder)
    except Damaged:
        # Our own unfinished records are written again. Any others are not ours to replace.
        has_our_log = (folder / run_folder.OUTPUT).exists() and not states.has_domainbeds_log(folder)
        if not (has_our_log or state_path.exists()):
            raise
        header = None
    if header:
        return header
    try:
        return RunHeader.from_fields(torch_files.load_resume_state(state_path)["header"], state_path)
    except Damaged:
        return None


def config_as_started(config: RunConfig, earlier: RunHeader) -> RunConfig:
    """Returns the settings to resume with. A run that another release began keeps the defaults that it had."""
    if (
        config.older_run
        or not older_runs.is_older(earlier)
        or not older_runs.is_same_command(config.args, earlier.args)
    ):
        return config
    return replace(RunConfig.of(config.args, older_run=earlier), has_default_target=config.has_default_target)


def changes_by_todays_defaults(config: RunConfig) -> list[str]:
    """Returns a phrase for each way in which a new run of this command would differ from the older one."""
    if config.args.init_from and not config.is_update:
        return [changed_defaults.UPDATES]
    older = config.older_run
    if not older or not (config.is_own_data or older.info.init_from):
        return []
    try:
        return LoadedDataset(RunConfig.of(config.args)).identity.differences(older.identity)
    except UserError as error:
        return [f"it would be refused: {str(error).rstrip('.')}"]


def check_holds_no_files_of_the_user(folder: Path) -> None:
    """Raises UserError if no run has been started in a folder, and it holds a file that one would replace."""
    with suppress(Damaged):
        if (folder / run_folder.LOCK).exists() or run_folder.read_header(folder):
            return
    for pattern in (
        *_MODELS,
        run_folder.RESUME_STATE,
        run_folder.RESUME_RECORDS,
        run_folder.RECORDS,
        "candidate_step*.pkl",
    ):
        for path in folder.glob(pattern):
            if path.stat().st_size:
                raise _would_be_lost(path)


def check_holds_no_other_model(folder: Path, config: RunConfig) -> None:
    """Raises UserError if an unfinished run's folder holds a model that is not of that run."""
    identity = Identity.of(config.args, config.setting, DataFingerprints())
    for pattern in _MODELS:
        for path in folder.glob(pattern):
            try:
                saved = torch_files.load_model(path)
                is_kept_parent = saved.get("kept_by") == config.setting.values["backbone"]
                is_ours = is_kept_parent or not identity.differences(RunHeader.of_model(saved).identity)
            except UserError as error:
                is_ours = isinstance(error, Damaged)
            if not is_ours:
                raise _would_be_lost(path)


def _would_be_lost(path: Path) -> UserError:
    return UserError(f"{path} is not this run's, and would be overwritten. Move it, or choose another --output_dir.")


def restart_if_paused_under_another_metric(folder: Path, earlier: RunHeader, args: TrainArgs) -> None:
    """Removes the resume state of a run that halving has paused, since it has kept only its own metric's best model."""
    is_paused = any((folder / mark).exists() for mark in (run_folder.PAUSED, run_folder.STOPPED))
    if is_paused and replace(earlier, args=args).metric != earlier.metric:
        warn(f"The run in {folder} has selected by {earlier.metric}, so it starts again from its first step.")
        saved_files.remove_resume_state(folder)


def check_same_run(folder: Path, earlier: RunHeader, config: RunConfig, identity: Identity) -> None:
    """Raises UserError if the folder holds another run, or one that cannot resume. Warns if a plugin was edited."""
    differences = identity.differences(earlier.identity)
    if differences:
        raise UserError(
            f"{folder} holds another run: now {'; '.join(differences)}. Restore that, or choose another --output_dir. "
            f"That run was: {earlier.args.command(domains=earlier.info.domains)}"
        )
    if earlier.is_foreign and not (folder / run_folder.DONE).exists():
        raise UserError(
            f"{folder} holds an unfinished run of DomainBed's, which cannot resume. Choose another --output_dir."
        )
    edits = fingerprints.imported_code(config).edits_since(earlier.plugin_code)
    if edits:
        warn(f"The source of a plugin has been edited since the run in {folder} began: {', '.join(edits)}.")


def reopen_if_a_model_is_damaged(folder: Path, earlier: RunHeader) -> None:
    """Takes the mark `done` from one of our runs if a model file of it is damaged, so that it is trained again."""
    damaged = None if earlier.is_foreign else saved_files.damaged_model(folder)
    if damaged:
        warn(f"{damaged} is damaged, so its run is trained again.")
        (folder / run_folder.DONE).unlink(missing_ok=True)


def restore(trainer: Trainer) -> None:
    """Loads the folder's last checkpoint into the trainer. If that is damaged, the run starts from its first step."""
    if not (trainer.folder / run_folder.RESUME_STATE).exists():
        return
    try:
        state = _checked_state(trainer.folder, trainer.header, trainer.context.frozen_digest)
    except Damaged as error:
        warn(f"{error} The run starts again from its first step.")
        saved_files.remove_resume_state(trainer.folder)
        return
    trainer.load_state_dict(state)


def _checked_state(folder: Path, header: RunHeader, frozen_digest: str | None) -> dict[str, Any]:
    """Returns the resume state with all its records. Raises Damaged if a file that it needs cannot be read."""
    path, args = folder / run_folder.RESUME_STATE, header.args
    state = torch_files.load_resume_state(path)
    earlier = RunHeader.from_fields(state["header"], path)
    state["records"] = run_folder.read_first_records(folder, state["earlier_records"]) + state["records"]
    if earlier.metric != header.metric:
        raise UserError(f"The run in {folder} has selected by {earlier.metric}, so it resumes with that --metric.")
    if state["frozen"] != frozen_digest:
        raise UserError(f"The frozen weights are not those with which the run in {folder} began. Restore them.")
    if args.models_kept != "none":
        if earlier.args.models_kept == "none":
            raise UserError(f"The run in {folder} has kept no model, so it resumes only with --keep_models none.")
        # The run could not end without the best model so far.
        selected, _ = selection.select_record(header, state["records"], metrics.get_metric(header.metric))
        if selected["step"] != PARENT_STEP:
            torch_files.load_model(saved_files.candidate_path(folder, selected["step"]))
    return state
