"""The function that launches, checks, shows and cleans up sweeps."""

from pathlib import Path
from typing import Any, Literal

from domainbed_ext.api.command import SPLIT, command, merge_split
from domainbed_ext.errors import JobsFailed, UserError, counted
from domainbed_ext.runs.storage.states import State
from domainbed_ext.sweeping import launchers, status
from domainbed_ext.sweeping.planning.request import OPTIONS, Request
from domainbed_ext.sweeping.result import SweepResult
from domainbed_ext.utils import log


@command(OPTIONS, [SPLIT], *launchers.BUILTIN, launchers.registered_options)
def sweep(
    output_dir: Path,
    *,
    command: Literal["launch", "check", "status", "delete_incomplete"] = "launch",
    command_launcher: str = "local",
    skip_confirmation: bool | None = None,
    retrain_edited: bool = False,
    resubmit: bool = False,
    seed: int | None = None,
    **options: Any,
) -> SweepResult:
    """Launches what is missing of a sweep, checks its cost, shows its status, or deletes its unfinished jobs.

    Args:
        output_dir: The sweep's folder.
        command: `launch` runs the missing jobs, and `check` estimates their cost. `status` counts the jobs in each
            state. `delete_incomplete` deletes the unfinished jobs that are neither running nor queued.
        command_launcher: Where the jobs run: local, multi_gpu, slurm, dummy, or a launcher that a plugin registers.
        skip_confirmation: Launch or delete without asking first. In Python that is the default.
        retrain_edited: Train anew the runs of a plugin that has been edited since they began.
        resubmit: Launch again the jobs that a launcher of your own has queued.
        seed: As in DomainBed, this changes nothing. A job's seed comes from its dataset, targets, trial and sample.

    Returns:
        The state of each job and a summary. After `check`, it also holds the cost.

    Raises:
        UserError: For bad input, before any job starts.
        JobsFailed: From `launch`, once all jobs have ended, if some failed.

    Examples:
        >>> import domainbed_ext
        >>> result = domainbed_ext.sweep(
        ...     "runs/sweep", datasets="DemoDigits", algorithms=["ERM", "CORAL"], n_trials=1, n_hparams=1,
        ...     test_envs="photo", steps=1, hparams={"batch_size": 8, "image_size": 16, "backbone": "convnet"},
        ... )
        >>> [str(state) for state in result.states.values()]
        ['done', 'done']
        >>> print(domainbed_ext.sweep("runs/sweep", command="status"))
        2 jobs: 2 done.
    """
    if command == "status":
        return status.show(output_dir)
    if seed:
        log.warn("--seed changes nothing, as in DomainBed. For repeats, use --n_trials.")
    request = Request.of(merge_split(options))
    confirm = _ask_on_the_terminal if skip_confirmation is False else lambda: True
    # These import torch.
    from domainbed_ext.sweeping import estimate, launching, survey

    if command == "delete_incomplete":
        return launching.delete_incomplete(request, output_dir, confirm)
    launcher = launchers.make(command_launcher, options)
    launcher.check(request.template)
    surveyed = survey.Survey(request, output_dir, launcher, retrain_edited, resubmit)
    surveyed.check_records()
    if command == "check":
        return estimate.check(surveyed, launcher, request.template.device)

    result = launching.launch(surveyed, launcher, confirm)
    if result.failed:
        raise JobsFailed(result.summary)
    diverged = [state for state in result.states.values() if state is State.DIVERGED]
    if diverged:
        log.warn(f"The tables leave out {counted(len(diverged), 'job')} that diverged.")
    return result


def _ask_on_the_terminal() -> bool:
    try:
        has_agreed = input("Are you sure? (y/n) ").strip().lower().startswith("y")
    except EOFError:
        raise UserError("There is no terminal to confirm on. Add --skip_confirmation.") from None
    if not has_agreed:
        log.info("Nothing was done.")
    return has_agreed
