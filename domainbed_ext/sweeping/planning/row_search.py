"""The hyperparameter samples of a trained row: random ones, the points of a grid, or a control's copies of either."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from domainbed_ext import hparam, hparams_registry
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.identity import Setting
from domainbed_ext.sweeping.planning import grids
from domainbed_ext.sweeping.planning.grids import Grid
from domainbed_ext.sweeping.planning.overrides import accepted_by
from domainbed_ext.training.start.config import RunConfig


class Sample(NamedTuple):
    """What the jobs of one sample share. The last two fields are the `point` and the `search` of a `Job`."""

    args: TrainArgs
    steps: int
    point: Hparams | None = None
    digest: str | None = None


class RowSearch:
    """Samples that are drawn by their numbers, as in DomainBed. A row that is not searched has sample 0 alone.

    Attributes:
        config: The settings of the default hyperparameters, or of a grid's first point.
        seeds: The numbers of the random samples.
        grid: The grid, or nothing.
        why_unsuited: The reason why the row cannot run, or the row that it is a control for.
    """

    def __init__(self, args: TrainArgs, seeds: range = range(1)) -> None:
        args.check()
        self.config = RunConfig.of(args)
        # What trains nothing has nothing to draw.
        self.seeds = seeds if self.config.gradient_steps else range(1)
        self.grid: Grid = {}
        self.why_unsuited = self.config.algorithm_class.why_unsuited(self.config.hparams)

    def __len__(self) -> int:
        return len(self.seeds) * grids.size(self.grid)

    @property
    def is_random(self) -> bool:
        return self.seeds.stop > 1

    @property
    def setting(self) -> Setting:
        """The setting that stands for the row, in which a grid's hyperparameters count as drawn."""
        # One row holds the derived runs of every metric, and a table takes those of its own.
        setting = replace(self.config, args=replace(self.config.args, metric=None)).setting
        return msgspec.structs.replace(setting, chosen=setting.chosen.difference(self.grid), drawn=frozenset(self.grid))

    @property
    def examples(self) -> Sequence[RunConfig]:
        """Some settings, among which each value of a grid occurs."""
        return [self.config]

    def samples(self, trial: int) -> Sequence[Sample]:
        config = self.config
        return [
            Sample(replace(config.args, hparams_seed=seed), config.steps, digest=config.search_digest if seed else None)
            for seed in self.seeds
        ]

    def control(self, keeps_style: bool) -> "RowSearch":
        """Returns the search of ERM over the settings that it shares with this row."""
        if self.is_random:
            return _CopiedSamples(self, keeps_style)
        return RowSearch(_control_args(self.config, keeps_style))


class GridSearch(RowSearch):
    """The points of a grid. Each is an ordinary run with given hyperparameters, so other grids and rows can share it.

    Every value is checked at once, but the points are not built until their jobs are.
    """

    def __init__(self, grid: Grid, args_at: Callable[[Hparams], TrainArgs]) -> None:
        super().__init__(args_at(grids.first_point(grid)))
        self.grid = grid
        self._args_at = args_at
        self._by_value = {name: [self._config_at({name: value}) for value in grid[name]] for name in grid}

    @property
    def examples(self) -> Sequence[RunConfig]:
        return [config for configs in self._by_value.values() for config in configs]

    def samples(self, trial: int) -> Sequence[Sample]:
        return self._samples

    def control(self, keeps_style: bool) -> RowSearch:
        def control_at(point: Hparams) -> TrainArgs:
            return _control_args(self._config_at(point), keeps_style)

        # A value stays if it gives the control other settings, or another length, than the values before it.
        first, grid = control_at({}), {}
        for name, configs in self._by_value.items():
            distinct: dict[str, Any] = {}
            for value, config in zip(self.grid[name], configs, strict=True):
                distinct.setdefault(repr(_control_args(config, keeps_style)), value)
            if len(distinct) > 1 or name in first.overrides:
                grid[name] = list(distinct.values())
        return GridSearch(grid, control_at) if grid else RowSearch(first)

    @cached_property
    def _samples(self) -> list[Sample]:
        """A sample for each point. A point whose values change nothing repeats the earlier one that it equals."""
        samples = []
        by_setting: dict[str, Sample] = {}
        for point in grids.points(self.grid):
            config = self._config_at(point)
            samples.append(
                by_setting.setdefault(config.setting.canonical_text, Sample(config.args, config.steps, point))
            )
        return samples

    def _config_at(self, values: Hparams) -> RunConfig:
        """Returns the settings with these values, and with the first value of each other hyperparameter."""
        point = grids.first_point(self.grid) | values
        try:
            return RunConfig.of(self._args_at(point))
        except UserError as error:
            raise UserError(f"`search` gives {hparam.format_overrides(point)}. {error}") from None


class _CopiedSamples(RowSearch):
    """A control's samples. Each has the seed of a method's random sample, and the values that the method drew."""

    def __init__(self, method: RowSearch, keeps_style: bool) -> None:
        super().__init__(_control_args(method.config, keeps_style), method.seeds)
        self._method = method
        self._keeps_style = keeps_style

    def samples(self, trial: int) -> Sequence[Sample]:
        samples = []
        for sample in self._method.samples(trial):
            method = RunConfig.of(replace(sample.args, trial_seed=trial))
            args = _control_args(method, self._keeps_style)
            drawn = method.searchable.difference(method.overrides)
            point = {name: value for name, value in args.overrides.items() if name in drawn}
            samples.append(Sample(args, method.gradient_steps, point))
        return samples


def _control_args(method: RunConfig, keeps_style: bool) -> TrainArgs:
    """Returns ERM with the method's gradient steps, and its value of each shared hyperparameter but the style."""
    args, overrides = method.args, dict(method.overrides)
    if not keeps_style:
        overrides.pop("style", None)
    overrides = accepted_by(overrides, "ERM", args.dataset)
    # Values are copied one at a time, since one can settle another or bring further hyperparameters.
    for _ in method.hparams:
        control = hparams_registry.resolve("ERM", args.dataset, args.hparams_seed, args.trial_seed, overrides)
        shared_names = [name for name in control if name in method.hparams and name != "style"]
        differing = [name for name in shared_names if control[name] != method.hparams[name]]
        if not differing:
            break
        overrides[differing[0]] = method.hparams[differing[0]]
    return replace(args, algorithm="ERM", hparams=hparam.format_overrides(overrides), steps=method.gradient_steps)
