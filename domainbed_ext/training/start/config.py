"""A run's settings, resolved once from its arguments and the registries. No image is read."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from domainbed_ext import algorithms, datasets, hparams_registry, plugins
from domainbed_ext.algorithms import Algorithm
from domainbed_ext.algorithms.addons import catalog
from domainbed_ext.datasets import DomainList, MultipleDomainDataset
from domainbed_ext.datasets.loader import source_sampling
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams, Space
from domainbed_ext.networks.backbones import build, hub_files, text_tower
from domainbed_ext.runs import older_runs
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.header import RunHeader, backbone_identity
from domainbed_ext.runs.identity import Setting
from domainbed_ext.runs.storage import model_file
from domainbed_ext.utils import limits
from domainbed_ext.utils.log import warn_once
from domainbed_ext.utils.seeding import seed_hash

_SAMPLES_IN_A_DIGEST = 32


@dataclass(frozen=True)
class RunConfig:
    """A run's arguments, with everything that follows from them."""

    args: TrainArgs
    # The hyperparameters that the user gave.
    overrides: Hparams
    # The hyperparameters that this algorithm has on this dataset, with their defaults.
    space: Space
    # The value of each for this run.
    hparams: Hparams
    steps: int
    default_steps: int
    checkpoint_freq: int
    algorithm_class: type[Algorithm]
    dataset_class: type[MultipleDomainDataset]
    # None until the domains have been listed. A sweep can be planned without the data.
    domains: DomainList | None = None
    # The header of the run that these settings resume, if it keeps the defaults of another release.
    older_run: RunHeader | None = None
    # Whether some of the user's own sites are held out, though no target was named.
    has_default_target: bool = False

    @classmethod
    def of(
        cls,
        args: TrainArgs,
        hparams: Hparams | None = None,
        steps: int | None = None,
        older_run: RunHeader | None = None,
    ) -> "RunConfig":
        """Resolves the arguments. Give `hparams` and `steps` if they were resolved before, as in another process."""
        overrides, dataset_class = args.overrides, datasets.get_dataset_class(args.dataset)
        known = older_runs.data_overrides(args, older_run)
        implied = datasets.with_implied_hparams(args.dataset, args.data_dir, known)
        if implied.get("split") != known.get("split") and args.holdout_fraction != TrainArgs.holdout_fraction:
            raise UserError("--holdout_fraction has no meaning beside the data's own split. Add --split domainbed.")
        names = args.algorithm, args.dataset
        space = hparams_registry.space(*names, implied)
        hparams = hparams or hparams_registry.resolve(*names, args.hparams_seed, args.trial_seed, implied, space)
        if older_run:
            hparams = older_runs.as_started(args, hparams, older_run)
        default_steps = hparams_registry.default_steps(*names, hparams)
        steps = steps or args.steps or default_steps
        frequency = args.checkpoint_freq or dataset_class.CHECKPOINT_FREQ
        algorithm_class = algorithms.get_algorithm_class(args.algorithm)
        if not algorithm_class.gradient_steps(default_steps, hparams):  # it trains nothing, and is only scored
            if args.init_from:
                raise UserError(f"{args.algorithm} trains nothing, so --init_from has no meaning beside it.")
            steps, frequency = default_steps, dataset_class.CHECKPOINT_FREQ
        limits.check("The number of steps", steps, limits.STEPS)
        limits.check("The number of checkpoints", steps // frequency, limits.CHECKPOINTS, "Raise --checkpoint_freq.")
        if args.steps and "n_outer" in overrides:
            warn_once('"n_outer" has no effect beside --steps.')
        if 0 < hparams.get("domains_per_batch", 0) < algorithm_class.MIN_SOURCES:
            raise UserError(f'{args.algorithm} needs a "domains_per_batch" of at least {algorithm_class.MIN_SOURCES}.')
        lengths = steps, default_steps, frequency
        return cls(args, overrides, space, hparams, *lengths, algorithm_class, dataset_class, older_run=older_run)

    @classmethod
    def checked(cls, args: TrainArgs) -> "RunConfig":
        """Loads the plugins and resolves the arguments. Raises UserError for bad arguments or targets."""
        plugins.load(args.plugins)
        args.check()
        config = cls.of(args, older_run=older_runs.find(args))
        domains = config.list_domains()
        domains.check_targets(args.test_envs)
        return config.with_domains(domains)

    def list_domains(self) -> DomainList:
        overrides = older_runs.data_overrides(self.args, self.older_run)
        return datasets.list_domains(self.args.dataset, self.args.data_dir, overrides)

    def with_domains(self, domains: DomainList) -> "RunConfig":
        """Returns these settings with the data's domains. Raises UserError if the algorithm cannot train here."""
        if self.why_unsuited:
            raise UserError(self.why_unsuited)
        if self.starts_from_text:
            text_tower.check(self.hparams)
        # An update's sources are known only once the parent's have been added.
        if not self.adds_parent_data:
            self.algorithm_class.check_sources(len(domains.names) - len(self.args.test_envs))
        return replace(self, domains=domains)

    @property
    def why_unsuited(self) -> str | None:
        """The reason why the algorithm has no meaning with these settings, or None."""
        return self.algorithm_class.why_unsuited(self.hparams, bool(self.args.init_from))

    @cached_property
    def is_update(self) -> bool:
        return older_runs.is_update(self.args)

    @property
    def adds_parent_data(self) -> bool:
        return self.is_update and not self.args.without_parent_data

    def domains_per_step(self, domains: int) -> int:
        """Returns the number of sources in each step, on a dataset with this many domains."""
        return source_sampling.per_step(domains - len(self.args.test_envs), self.hparams.get("domains_per_batch", 0))

    @property
    def is_own_data(self) -> bool:
        return issubclass(self.dataset_class, datasets.ImageFolder | datasets.Manifest)

    @property
    def gradient_steps(self) -> int:
        return self.algorithm_class.gradient_steps(self.steps, self.hparams)

    @property
    def starts_from_a_probe(self) -> bool:
        return catalog.is_addon_switch(self.space, "head_init") and self.hparams["head_init"] == "linear_probe"

    @property
    def starts_from_text(self) -> bool:
        """Whether the run needs the text tower. One that starts from a model takes that model's head instead."""
        has_text_head = catalog.is_addon_switch(self.space, "head_init") and self.hparams["head_init"] == "text"
        return has_text_head and not self.args.init_from

    @cached_property
    def backbone(self) -> str:
        """The name of the network and of its weights, as results show it."""
        if not self.args.init_from:
            return build.describe(self.hparams)
        run, name = Path(self.args.init_from), hub_files.short_name(self.hparams["backbone"])
        digest = model_file.digest(model_file.model_path(run))[:8]
        # After the dot comes the tag of the pretrained weights, which the parent's weights replace.
        architecture = name if hub_files.is_hub(name) else name.split(".")[0]
        return f"{architecture} from {run.resolve().name} (SHA-256 {digest})"

    @cached_property
    def searchable(self) -> set[str]:
        """The hyperparameters that a random search samples, unless they are given."""
        return hparams_registry.searched_names(self.args.algorithm, self.args.dataset, self.overrides, self.space)

    @cached_property
    def search_digest(self) -> str:
        """A digest of some fixed samples of the random search, which changes when its ranges do."""
        names, sampled = sorted(self.searchable - self.overrides.keys()), []
        for seed in range(_SAMPLES_IN_A_DIGEST):
            hparams = hparams_registry.sample(self.args.algorithm, self.args.dataset, seed, self.overrides, self.space)
            values = [hparams[name] for name in names]
            sampled.append([f"{value:.6g}" if isinstance(value, float) else value for value in values])
        return hashlib.sha256(repr([names, sampled]).encode()).hexdigest()[:6]

    @cached_property
    def setting(self) -> Setting:
        searched = self.searchable if self.args.hparams_seed else set()
        given = self.overrides.keys() & self.space.keys()
        chosen = [name for name in given if name in searched or self.hparams[name] != self.space[name].default]
        if self.checkpoint_freq != self.dataset_class.CHECKPOINT_FREQ:
            chosen.append("checkpoint_freq")
        lengths = {"steps": self.steps, "checkpoint_freq": self.checkpoint_freq}
        resolved = {"backbone": backbone_identity(self.backbone), **lengths}
        return Setting.of(self.args, self.hparams, resolved, chosen, searched - given)

    def build_algorithm(self, dataset: MultipleDomainDataset, pretrained: bool = True) -> Algorithm:
        """Builds the algorithm on the host. Without `pretrained`, its backbone has random weights."""
        hparams = self.hparams if pretrained else self.hparams | {"weights": build.RANDOM_WEIGHTS}
        sources = self.domains_per_step(len(dataset))
        with torch.random.fork_rng(devices=[], enabled=self.starts_from_a_probe):
            # The samples of a search share one probe, so they must share the random weights under it too.
            if self.starts_from_a_probe:
                torch.default_generator.manual_seed(seed_hash(sorted(self.args.test_envs), self.args.trial_seed))
            algorithm = self.algorithm_class.for_classes(dataset.input_shape, dataset.class_names, sources, hparams)
        algorithm.set_length(self.gradient_steps)
        return algorithm
