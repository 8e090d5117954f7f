"""The hooks of every run, in the order in which they must be called."""

import math
from typing import Any

from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs import metrics, selection, versions
from domainbed_ext.training import saved_files
from domainbed_ext.training.trainer import Hook, Trainer
from domainbed_ext.utils import log
from domainbed_ext.utils.progress import duration, progress


class Checkpoints(Hook):
    """The resume state is the commit point: what is written before it is new files, and what follows is derived."""

    def on_checkpoint(self, trainer: Trainer) -> None:
        args, folder, step = trainer.header.args, trainer.folder, trainer.step
        selected_step = trainer.selected()[0]["step"]
        if args.models_kept != "none":
            if selected_step == step:
                saved_files.save_model(saved_files.candidate_path(folder, step), trainer.parts, step, whole=False)
            if args.save_model_every_checkpoint:
                saved_files.save_model(folder / f"model_step{step}.pkl", trainer.parts, step)
        last = {"records": trainer.records[-1:], "earlier_records": len(trainer.records) - 1}
        saved_files.save(folder / run_folder.RESUME_STATE, trainer.state_dict() | last, versions.RESUME_STATE)
        saved_files.remove_candidates(folder, keep_step=selected_step)

    def on_end(self, trainer: Trainer) -> None:
        kept, folder = trainer.header.args.models_kept, trainer.folder
        if kept == "all":
            saved_files.save_model(folder / run_folder.LAST_MODEL, trainer.parts, trainer.step)
        if kept != "none":
            selected = saved_files.candidate_path(folder, trainer.selected()[0]["step"])
            saved_files.complete_model(selected, folder / run_folder.SELECTED_MODEL, trainer.parts)


class Records(Hook):
    """Appends, so that a checkpoint's cost does not grow with those before it. A run resumes from either copy."""

    def on_start(self, trainer: Trainer) -> None:
        for name in (run_folder.RESUME_RECORDS, run_folder.RECORDS) if trainer.records else ():
            run_folder.write_records(trainer.folder, trainer.header, trainer.records, name)

    def on_checkpoint(self, trainer: Trainer) -> None:
        for name in (run_folder.RESUME_RECORDS, run_folder.RECORDS):
            if len(trainer.records) == 1:  # an attempt that could not be resumed may have left its own
                (trainer.folder / name).unlink(missing_ok=True)
            run_folder.append_record(trainer.folder, trainer.header, trainer.records[-1], name)

    def on_end(self, trainer: Trainer) -> None:
        run_folder.write_records(trainer.folder, trainer.header, trainer.records)


class Progress(Hook):
    TRANSIENT = ("_bar",)

    def on_start(self, trainer: Trainer) -> None:
        if trainer.records:
            log.info(f"Resuming after step {trainer.step:,}.")
        self._open_bar(trainer)

    def _open_bar(self, trainer: Trainer) -> None:
        self._bar = progress("Training", " steps", total=trainer.header.steps, initial=trainer.step + 1)

    def on_step(self, trainer: Trainer, values: dict[str, Any]) -> None:
        self._bar.update()

    def on_checkpoint(self, trainer: Trainer) -> None:
        record, steps = trainer.records[-1], trainer.header.steps
        metric = metrics.get_metric(trainer.header.args.metric)
        (score,) = selection.validation_scores(trainer.header, [record], metric.name)
        steps_left = steps - 1 - trainer.step
        scorings_left = math.ceil(steps_left / trainer.parts.checkpoint_freq)
        left = steps_left * record["step_time"] + scorings_left * record["eval_time"]
        loss = f"  loss {record['loss']:.4f}" if "loss" in record else ""
        # The first step includes start-up work, and says little about the rest.
        estimate = f"  {duration(left)} left" if trainer.step and steps_left else ""
        self._bar.clear()
        log.info(
            f"step {trainer.step:>{len(str(steps))}}/{steps}{loss}  source validation {metric.text(score)}{estimate}"
        )
        if not trainer.step:  # or the bar would take the first scoring for the time of a step
            self._bar.close()
            self._open_bar(trainer)

    def on_exit(self, trainer: Trainer) -> None:
        self.on_end(trainer)

    def on_end(self, trainer: Trainer) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()
