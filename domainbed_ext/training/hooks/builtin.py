"""The hooks of every run, in the order in which they must be called."""

from typing import Any

from domainbed_ext.runs import metrics, selection
from domainbed_ext.runs.parent import PARENT_STEP
from domainbed_ext.runs.records import seconds_per_step
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.training import saved_files
from domainbed_ext.training.trainer import Hook, Trainer
from domainbed_ext.utils import log
from domainbed_ext.utils.progress import duration, progress


class Checkpoints(Hook):
    """Saves the models and the resume state.

    A checkpoint counts once its resume state is written. Whatever is written before that goes into a new file, and
    whatever comes after can be made again from the state. So a run that is killed at any moment can resume.
    """

    def on_checkpoint(self, trainer: Trainer) -> None:
        args, folder, step = trainer.header.args, trainer.folder, trainer.step
        selected_step = trainer.selected()[0]["step"]
        if args.models_kept != "none":
            if selected_step == step:
                saved_files.save_model(saved_files.candidate_path(folder, step), trainer.context, step, whole=False)
            if args.save_model_every_checkpoint:
                saved_files.save_model(folder / f"model_step{step}.pkl", trainer.context, step)
        saved_files.save_resume_state(folder, trainer.state_dict())
        saved_files.remove_candidates(folder, keep_step=selected_step)

    def on_end(self, trainer: Trainer) -> None:
        kept, folder = trainer.header.args.models_kept, trainer.folder
        if kept == "all":
            saved_files.save_model(folder / run_folder.LAST_MODEL, trainer.context, trainer.step)
        if kept == "none":
            return
        step, path = trainer.selected()[0]["step"], folder / run_folder.SELECTED_MODEL
        if step == PARENT_STEP:
            saved_files.save_parent(path, trainer.context)
        else:
            saved_files.complete_model(saved_files.candidate_path(folder, step), path, trainer.context)


class Records(Hook):
    """Appends each record to two files, so that a run can resume if either is damaged."""

    _FILES = (run_folder.RESUME_RECORDS, run_folder.RECORDS)

    def on_start(self, trainer: Trainer) -> None:
        if not trainer.records:
            return
        # A killed run may have left either file a record short, or with half a line.
        for name in self._FILES:
            run_folder.write_records(trainer.folder, trainer.header, trainer.records, name)

    def on_checkpoint(self, trainer: Trainer) -> None:
        for name in self._FILES:
            # An attempt that could not be resumed may have left its own records.
            if len(trainer.records) == 1:
                (trainer.folder / name).unlink(missing_ok=True)
            run_folder.append_record(trainer.folder, trainer.header, trainer.records[-1], name)

    def on_end(self, trainer: Trainer) -> None:
        run_folder.write_records(trainer.folder, trainer.header, trainer.records)


class Progress(Hook):
    """Shows a progress bar, and logs a line for each checkpoint."""

    TRANSIENT = ("_bar",)

    def __init__(self) -> None:
        self._bar: Any = None

    def on_start(self, trainer: Trainer) -> None:
        if trainer.records:
            log.info(f"Resuming after step {trainer.step:,}.")
        self._open_bar(trainer)

    def on_step(self, trainer: Trainer, values: dict[str, Any]) -> None:
        self._bar.update()

    def on_checkpoint(self, trainer: Trainer) -> None:
        self._bar.clear()
        log.info(_checkpoint_line(trainer))
        # The bar starts again, so that it does not take the first scoring for the time of a step.
        if trainer.step == 0:
            self._bar.close()
            self._open_bar(trainer)

    def on_exit(self, trainer: Trainer) -> None:
        if self._bar is not None:
            self._bar.close()

    def _open_bar(self, trainer: Trainer) -> None:
        self._bar = progress("Training", " steps", total=trainer.header.steps, initial=trainer.step + 1)


def _checkpoint_line(trainer: Trainer) -> str:
    """Returns a line with the step, the loss, the source validation score and the time left."""
    record, steps = trainer.records[-1], trainer.header.steps
    metric = metrics.get_metric(trainer.header.metric)
    (score,) = selection.validation_scores(trainer.header, [record], metric.name)
    items = [f"step {trainer.step:>{len(str(steps))}}/{steps}"]
    if "loss" in record:
        items.append(f"loss {record['loss']:.4f}")
    items.append(f"source validation {metric.text(score)}")
    steps_left, seconds = steps - 1 - trainer.step, seconds_per_step(trainer.records)
    if steps_left and seconds is not None:
        items.append(f"{duration(steps_left * seconds)} left")
    return "  ".join(items)
