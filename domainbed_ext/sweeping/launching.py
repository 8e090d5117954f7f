"""`sweep launch` and `sweep delete_incomplete`."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from domainbed_ext import command_launchers, datasets, plugins, run_folder
from domainbed_ext.errors import EXIT_FAILED, NeedsGpu, UnknownName, UserError, counted
from domainbed_ext.pipeline import batches
from domainbed_ext.sweeping import claims, plans, recipes, slurm, states, status
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.planning import Planner
from domainbed_ext.sweeping.plans import Plan
from domainbed_ext.sweeping.request import Request
from domainbed_ext.sweeping.states import State
from domainbed_ext.training import devices, setup


@dataclass(frozen=True)
class Launcher:
    name: str = "local"
    parallel_jobs: int | None = None
    jobs_per_gpu: int = 1
    slurm_options: slurm.SlurmOptions = field(default_factory=slurm.SlurmOptions)

    def check(self) -> None:
        plugins.load_installed()
        if self.name not in command_launchers.REGISTRY:
            raise UnknownName("launcher", self.name, command_launchers.REGISTRY)
        if self.name == "multi_gpu":
            command_launchers.visible_gpus()
        elif self.name == "slurm":
            slurm.check_available()


def make_plans(request: Request, recipe_names: Sequence[str] | None) -> tuple[list[Plan], list[str]]:
    """The plans, and the lines that explain their size."""
    planner = Planner(request)
    if recipe_names:
        loaded = [recipes.load(name) for name in recipes.expand_names(list(recipe_names))]
        made = [planner.from_recipe(recipe) for recipe in loaded]
        planner.check_flags_are_used(loaded)
    else:
        made = [planner.from_flags()]
    if not any(plan.jobs for plan in made):
        raise UserError("\n".join(["These flags leave no job to run.", *planner.explanation]))
    return [plan for plan in made if plan.jobs], list(dict.fromkeys(planner.explanation))


def launch(
    request: Request, recipe_names: Sequence[str] | None, sweep_dir: Path, launcher: Launcher, confirmed: bool
) -> int:
    """Runs what is missing. Returns the exit code."""
    launcher.check()
    made, explanation = make_plans(request, recipe_names)
    for dataset in {job.args.dataset for plan in made for job in plan.jobs}:
        datasets.get_dataset_class(dataset).check_output_dir(request.template.data_dir, sweep_dir)
    jobs, found = _locate(made, sweep_dir)
    missing = [jobs[name] for name, state in found.items() if state in states.TO_LAUNCH]
    print("\n".join(explanation))
    if shared := sum(len(plan.jobs) for plan in made) - len(jobs):
        print(f"{counted(shared, 'job')} of these repeat others, and are trained once.")
    print(status.tally(found))
    if State.ABANDONED in found.values():
        print("DomainBed's unfinished runs cannot resume. Run delete_incomplete to have them trained anew.")
    print(f"About to launch {counted(len(missing), 'job')}.", flush=True)
    if missing and not confirmed and not _confirm():
        return 0
    if launcher.name == "dummy":
        command_launchers.REGISTRY["dummy"]([_command(job, sweep_dir) for job in missing])
        return 0
    if missing and launcher.name in ("local", "multi_gpu", "in_process"):
        devices.choose(request.template.device)
    _check_data_and_weights(missing)

    with claims.deciding(sweep_dir):
        jobs, found = _locate(made, sweep_dir)
        missing = [jobs[name] for name, state in found.items() if state in states.TO_LAUNCH]
        for plan in made:
            plans.save(plan, sweep_dir)
        for job in missing:
            (sweep_dir / job.folder / run_folder.FAILED).unlink(missing_ok=True)
        claims.forget_slurm_ids(sweep_dir, [job.folder for job in missing])
        claim = claims.Claim(sweep_dir, [job.folder for job in missing])
    try:
        if missing:
            _start({_command(job, sweep_dir): job.folder for job in missing}, sweep_dir, launcher, claim)
    finally:
        claim.release()
    found = states.states(jobs, sweep_dir)
    print("\n".join(status.describe(jobs, found, sweep_dir)))
    print(f"For the tables: python -m domainbed_ext.scripts.collect_results --input_dir {shlex.quote(str(sweep_dir))}")
    # A job that could not even write why it failed, on a full disk say, is simply not done.
    unfinished = launcher.name in ("local", "multi_gpu") and any(
        found[job.folder] in states.TO_LAUNCH for job in missing
    )
    return EXIT_FAILED if unfinished else status.exit_code(found)


def delete_incomplete(request: Request, recipe_names: Sequence[str] | None, sweep_dir: Path, confirmed: bool) -> int:
    """Deletes unfinished jobs that are neither running nor queued: the flags' jobs, or all if they name none."""
    if recipe_names or request.datasets or request.algorithms:
        jobs, found = _locate(make_plans(request, recipe_names)[0], sweep_dir)
    else:
        jobs = states.known_jobs(sweep_dir)
        found = states.states(jobs, sweep_dir)
    if not jobs:
        raise UserError(f"{sweep_dir} holds no sweep.")
    doomed = [name for name, state in found.items() if state in states.TO_DELETE]
    print(f"{status.tally(found)}\nAbout to delete {counted(len(doomed), 'job')}, with the state to resume them from.")
    if doomed and (confirmed or _confirm()):
        with claims.deciding(sweep_dir):
            doomed = [name for name, state in states.states(doomed, sweep_dir).items() if state in states.TO_DELETE]
            claims.forget_slurm_ids(sweep_dir, doomed)
            for name in doomed:
                with suppress(FileNotFoundError):  # a job that Slurm could not start has no folder
                    shutil.rmtree(sweep_dir / name)
        print(f"Deleted {counted(len(doomed), 'job')}.")
    return 0


def _locate(made: Sequence[Plan], sweep_dir: Path) -> tuple[dict[str, Job], dict[str, State]]:
    """The distinct jobs by folder, whole trials first, so that a sweep cut short has whole tables."""
    planned = sorted((job for plan in made for job in plan.jobs), key=lambda job: job.args.trial_seed)
    states.adopt_folders(planned, sweep_dir)
    jobs = {job.folder: job for job in planned}
    return jobs, states.states(jobs, sweep_dir)


def _confirm() -> bool:
    try:
        answer = input("Are you sure? (y/n) ")
    except EOFError:
        raise UserError("There is no terminal to confirm on. Add --skip_confirmation.") from None
    if not answer.strip().lower().startswith("y"):
        print("Nothing was done.")
        return False
    return True


def _command(job: Job, sweep_dir: Path) -> str:
    return replace(job.args, output_dir=str(sweep_dir / job.folder)).command(sys.executable)


def _check_data_and_weights(jobs: Sequence[Job]) -> None:
    """Builds each setting's dataset and algorithm once, so that a mistake stops the launch and not every job."""
    loaded: dict[str, Any] = {}
    # Of each setting, the job with the fewest sources and the first draw.
    ordered = sorted(jobs, key=lambda job: (len(job.args.test_envs), -job.args.hparams_seed))
    for job in {job.setting: job for job in ordered}.values():
        hparams, _ = setup.resolve(job.args)
        data_hparams = {name: hparams.get(name) for name in ("split", "split_dir", "allow_missing_files", "image_size")}
        key = repr((job.args.dataset, data_hparams))
        if key not in loaded:
            loaded[key] = setup.load_dataset(job.args, hparams)[0]
            if isinstance(loaded[key], datasets.ImageDataset):
                batches.cached_images(loaded[key], hparams["image_size"])
        with suppress(NeedsGpu):  # a login node has none
            setup.build_algorithm(job.args, hparams, loaded[key])


def _start(folders: dict[str, str], sweep_dir: Path, launcher: Launcher, claim: claims.Claim) -> None:
    """`folders` has the folder of each command."""
    function = command_launchers.REGISTRY[launcher.name]
    options: dict[object, dict[str, Any]] = {
        command_launchers.local_launcher: {"parallel_jobs": launcher.parallel_jobs},
        command_launchers.multi_gpu_launcher: {"jobs_per_gpu": launcher.jobs_per_gpu},
        command_launchers.slurm_launcher: {
            "options": launcher.slurm_options,
            "log_dir": sweep_dir / slurm.LOGS,
            "parallel_jobs": launcher.parallel_jobs,
            "on_submitted": lambda ids: claim.hand_to_slurm({folders[command]: job for command, job in ids.items()}),
        },
    }
    function(list(folders), **options.get(function, {}))
