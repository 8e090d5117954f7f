"""Hooks that copy each checkpoint's record to TensorBoard or to Weights & Biases."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from domainbed_ext.runs import selection
from domainbed_ext.training.checkpoint import random_state
from domainbed_ext.training.trainer import Hook, Trainer
from domainbed_ext.utils import log


class Logger(Hook):
    """Sends each record to a logging library. Subclasses write `open`, `write` and `close`.

    A record is sent before its checkpoint is saved, so a killed run may repeat a point but never loses one.
    """

    TRANSIENT = ("_client", "_failed")

    def __init__(self) -> None:
        # How many records it has written. A run that resumes sends the rest.
        self.logged = 0
        self._client: Any = None
        self._failed = False

    def open(self, trainer: Trainer, first_step: int) -> Any:
        """Returns the library's client, which will get the points from `first_step` on."""
        raise NotImplementedError

    def write(self, step: int, values: dict[str, float]) -> None:
        raise NotImplementedError

    def close(self, finished: bool) -> None:
        raise NotImplementedError

    def on_start(self, trainer: Trainer) -> None:
        unsent = trainer.records[self.logged :]
        with self._isolated(trainer):
            self._client = self.open(trainer, unsent[0]["step"] if unsent else trainer.step + 1)
        self.on_checkpoint(trainer)

    def on_checkpoint(self, trainer: Trainer) -> None:
        if self._failed:
            return
        with self._isolated(trainer):
            for record in trainer.records[self.logged :]:
                (score,) = selection.validation_scores(trainer.header, [record], trainer.header.metric)
                numbers = {name: value for name, value in record.items() if isinstance(value, int | float)}
                del numbers["step"]
                self.write(record["step"], numbers | {"source_validation": score})
                self.logged += 1

    def on_exit(self, trainer: Trainer) -> None:
        if self._client is not None:
            with self._isolated(trainer):
                self.close(finished=trainer.step == trainer.header.steps - 1)

    @contextmanager
    def _isolated(self, trainer: Trainer) -> Iterator[None]:
        """Keeps the library from ending the run, or from changing its random state."""
        before = random_state.capture_random_state(trainer.device)
        try:
            yield
        except Exception as error:  # the libraries' failures are of many unrelated types
            if not self._failed:
                log.warn(f"{type(self).__name__} failed, and the run goes on without it: {error!r}")
            self._failed = True
        finally:
            random_state.restore_random_state(before, trainer.device)


class TensorBoard(Logger):
    def open(self, trainer: Trainer, first_step: int) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        # Points from `first_step` on were written by an attempt whose checkpoint was lost.
        return SummaryWriter(str(trainer.folder / "tensorboard"), purge_step=first_step)

    def write(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._client.add_scalar(name, value, step)
        self._client.flush()

    def close(self, finished: bool) -> None:
        self._client.close()


class WeightsAndBiases(Logger):
    def __init__(self) -> None:
        super().__init__()
        self.run_id = secrets.token_hex(8)

    def open(self, trainer: Trainer, first_step: int) -> Any:
        import wandb

        args, info = trainer.header.args, trainer.header.info
        targets = ", ".join(info.domains[env] for env in args.test_envs) or "none"
        return wandb.init(
            project=os.environ.get("WANDB_PROJECT", "domainbed_ext"),
            name=f"{args.algorithm} on {info.title}, target {targets}, trial {args.trial_seed}",
            id=self.run_id,
            resume="allow",
            reinit="create_new",
            dir=trainer.folder,
            config=vars(args) | {"hparams": trainer.header.hparams, "domains": info.domains},
            settings=wandb.Settings(console="off", quiet=True),
        )

    def write(self, step: int, values: dict[str, float]) -> None:
        self._client.log(values, step=step, commit=True)

    def close(self, finished: bool) -> None:
        self._client.finish(exit_code=0 if finished else 1)


LOGGERS: dict[str, type[Logger]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}
