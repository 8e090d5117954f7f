"""A run's settings, resolved once from its arguments and the registries. No data is read."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from domainbed_ext import algorithms, datasets, hparams_registry, plugins
from domainbed_ext.algorithms import Algorithm
from domainbed_ext.algorithms.addons import catalog
from domainbed_ext.datasets import MultipleDomainDataset
from domainbed_ext.datasets.loader import source_sampling
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams, Space
from domainbed_ext.networks.backbones import build, hub_files
from domainbed_ext.runs import model_file
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.header import backbone_identity
from domainbed_ext.runs.identity import Setting
from domainbed_ext.utils import limits
from domainbed_ext.utils.log import warn_once
from domainbed_ext.utils.seeding import seed_hash

_SAMPLES_IN_A_DIGEST = 32


@dataclass(frozen=True)
class RunConfig:
    args: TrainArgs
    # What was typed, what may be, and what the run has.
    overrides: Hparams
    space: Space
    hparams: Hparams
    steps: int
    default_steps: int
    checkpoint_freq: int
    algorithm_class: type[Algorithm]
    dataset_class: type[MultipleDomainDataset]

    @classmethod
    def of(cls, args: TrainArgs, hparams: Hparams | None = None, steps: int | None = None) -> "RunConfig":
        """`hparams` and `steps` are for a run that has been resolved before, such as in another process."""
        overrides, dataset_class = args.overrides, datasets.get_dataset_class(args.dataset)
        implied = datasets.with_implied(args.dataset, args.data_dir, overrides)
        if implied.get("split") != overrides.get("split") and args.holdout_fraction != TrainArgs.holdout_fraction:
            raise UserError("--holdout_fraction has no meaning beside the data's own split. Add --split domainbed.")
        names = args.algorithm, args.dataset
        space = hparams_registry.space(*names, implied)
        hparams = hparams or hparams_registry.resolve(*names, args.hparams_seed, args.trial_seed, implied, space)
        default_steps = hparams_registry.default_steps(*names, hparams)
        steps, frequency = steps or args.steps or default_steps, args.checkpoint_freq or dataset_class.CHECKPOINT_FREQ
        limits.check("The number of steps", steps, limits.STEPS)
        limits.check("The number of checkpoints", steps // frequency, limits.CHECKPOINTS, "Raise --checkpoint_freq.")
        if args.steps and "n_outer" in overrides:
            warn_once('"n_outer" has no effect beside --steps.')
        algorithm_class = algorithms.get_algorithm_class(args.algorithm)
        if 0 < hparams.get("domains_per_batch", 0) < algorithm_class.MIN_SOURCES:
            raise UserError(f'{args.algorithm} needs a "domains_per_batch" of at least {algorithm_class.MIN_SOURCES}.')
        return cls(args, overrides, space, hparams, steps, default_steps, frequency, algorithm_class, dataset_class)

    @classmethod
    def checked(cls, args: TrainArgs) -> "RunConfig":
        """Also loads the plugins, and refuses bad arguments and targets."""
        plugins.load(args.plugins)
        args.check()
        config = cls.of(args)
        datasets.resolve_test_envs(args.dataset, args.data_dir, args.test_envs, config.overrides)
        domains = datasets.num_environments(args.dataset, args.data_dir, config.overrides)
        config.algorithm_class.check_sources(domains - len(args.test_envs))
        return config

    def domains_per_step(self, domains: int) -> int:
        """The `num_domains` of the algorithm, on a dataset of so many."""
        return source_sampling.per_step(domains - len(self.args.test_envs), self.hparams.get("domains_per_batch", 0))

    @property
    def gradient_steps(self) -> int:
        return self.algorithm_class.gradient_steps(self.steps, self.hparams)

    @property
    def starts_from_a_probe(self) -> bool:
        return catalog.has(self.space, "head_init") and self.hparams["head_init"] == "linear_probe"

    @cached_property
    def backbone(self) -> str:
        """With its weights, as results name it."""
        if not self.args.init_from:
            return build.describe(self.hparams)
        run, name = Path(self.args.init_from), hub_files.short_name(self.hparams["backbone"])
        digest = model_file.digest(model_file.model_path(run))[:8]
        return f"{name if hub_files.is_hub(name) else name.split('.')[0]} from {run.resolve().name} (SHA-256 {digest})"

    @cached_property
    def searchable(self) -> set[str]:
        """The hyperparameters that a random search samples, unless they are typed."""
        return hparams_registry.searched_names(self.args.algorithm, self.args.dataset, self.overrides, self.space)

    @cached_property
    def search_digest(self) -> str:
        """Changes with a search's ranges: it covers the values of some fixed samples."""
        names, sampled = sorted(self.searchable - self.overrides.keys()), []
        for seed in range(_SAMPLES_IN_A_DIGEST):
            hparams = hparams_registry.sample(self.args.algorithm, self.args.dataset, seed, self.overrides, self.space)
            sampled.append([f"{v:.6g}" if isinstance(v := hparams[name], float) else v for name in names])
        return hashlib.sha256(repr([names, sampled]).encode()).hexdigest()[:6]

    @cached_property
    def setting(self) -> Setting:
        searched = self.searchable if self.args.hparams_seed else set()
        typed = self.overrides.keys() & self.space.keys()
        chosen = [name for name in typed if name in searched or self.hparams[name] != self.space[name].default]
        chosen += ["checkpoint_freq"] * (self.checkpoint_freq != self.dataset_class.CHECKPOINT_FREQ)
        lengths = {"steps": self.steps, "checkpoint_freq": self.checkpoint_freq}
        resolved = {"backbone": backbone_identity(self.backbone), **lengths}
        return Setting.of(self.args, self.hparams, resolved, chosen, searched - typed)

    def build_algorithm(self, dataset: MultipleDomainDataset, pretrained: bool = True) -> Algorithm:
        hparams = self.hparams if pretrained else self.hparams | {"weights": build.RANDOM_WEIGHTS}
        sources = self.domains_per_step(len(dataset))
        with torch.random.fork_rng(devices=[], enabled=self.starts_from_a_probe):
            if self.starts_from_a_probe:  # so that the samples of a search also share any other random weights
                torch.default_generator.manual_seed(seed_hash(sorted(self.args.test_envs), self.args.trial_seed))
            algorithm = self.algorithm_class.for_classes(dataset.input_shape, dataset.class_names, sources, hparams)
        algorithm.set_length(self.gradient_steps)
        return algorithm
