"""Loads a run's dataset and splits it, keeping to what the model that it starts from has seen."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from domainbed_ext import datasets
from domainbed_ext.datasets import DomainList, ImageDataset, MultipleDomainDataset, balance, parent_sources, seen_images
from domainbed_ext.datasets.index import Split
from domainbed_ext.datasets.loader.cached_dataset import open_cache
from domainbed_ext.datasets.parent_sources import SourcesMissing
from domainbed_ext.datasets.seen_images import SOURCES, SeenImages
from domainbed_ext.datasets.splits import are_equal, make_splits
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks.backbones import text_tower
from domainbed_ext.runs import lineage
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.identity import DataFingerprints, Identity
from domainbed_ext.runs.parent import Origin, StartingModel
from domainbed_ext.training.checkpoint import random_state
from domainbed_ext.training.start import fingerprints, warm_start
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.utils.log import warn_once
from domainbed_ext.utils.text import visible


class LoadedDataset:
    """A run's dataset with its splits. Loading it seeds the random generators, so build the algorithm next."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        args, hparams = config.args, config.hparams
        self.parent = _parent_of(args, hparams, config.adds_parent_data)
        self.parent_images = self.parent.seen_images if self.parent else {}
        self.dataset = _build_dataset(args, hparams)
        if config.starts_from_text:
            # The splits decode every image, so classes that are named by numbers are refused first.
            text_tower.class_texts(self.dataset.class_names, hparams["prompt"])
        # Where the parent's sources were found.
        self.origins = self._add_parent_sources(self.parent) if self.parent and config.adds_parent_data else []
        self.splits = split_domains(args, hparams, self.dataset, self.parent_images)
        if self.parent and hparams["inherit_split"] and not config.adds_parent_data:
            has_groups = isinstance(self.dataset, ImageDataset) and any(
                d.group_names for d in self.dataset.index.domains
            )
            if has_groups and seen_images.lacks_groups(self.parent_images, self.parent.header):
                warn_once(seen_images.unchecked("the groups of these images", self.parent.header))

    def _add_parent_sources(self, parent: warm_start.Parent) -> list[Origin]:
        config, dataset, images = self._config, self.dataset, self.parent_images
        advice = "To go on without them, at the risk of forgetting them, add --without_parent_data"
        if len(dataset) - len(config.args.test_envs) < config.algorithm_class.MIN_SOURCES:
            advice += f" --algorithm ERM, since {config.args.algorithm} needs more sources"
        if not (isinstance(dataset, ImageDataset) and "image_size" in parent.header.hparams):
            if config.args.dataset == parent.header.args.dataset:
                return []
            raise UserError(f"The parent's sources can join other data only if both are image files. {advice}.")
        try:
            if SOURCES in images:
                start = StartingModel(parent.sources, {}, origins=parent.origins)
                return parent_sources.add(dataset, config.args, images, start)
            if images and seen_images.are_all_in(images, dataset.index.domains):
                return []
            raise SourcesMissing(f"The parent's sources are not in {parent.header.args.data_dir}, or have changed.")
        except SourcesMissing as error:
            if_some = ", or to go on with those that are left" if SOURCES in images else ""
            raise UserError(f"{error} If they are elsewhere{if_some}, give --parent_data PATH. {advice}.") from None

    @cached_property
    def fingerprints(self) -> DataFingerprints:
        return fingerprints.data_of(self._config.args, self.dataset)

    @cached_property
    def acting(self) -> frozenset[str]:
        config = self._config
        return acting_defaults(config.args, config.hparams, self.dataset, self.parent_images, self.splits)

    @property
    def identity(self) -> Identity:
        return Identity.of(self._config.args, self._config.setting, self.fingerprints, acting=self.acting)


def load_dataset(
    args: TrainArgs, hparams: Hparams, parent_images: SeenImages | None = None, start: StartingModel | None = None
) -> tuple[MultipleDomainDataset, list[Split]]:
    """Seeds the random generators, and returns the dataset and its splits.

    `parent_images` are those of the model that the run starts from. Without them, they are read from that model.
    `start` is what a stored run has recorded of that model. An update's dataset has its sources too.
    """
    if parent_images is None:
        parent_images = _parent_images(args, hparams)
    dataset = _build_dataset(args, hparams)
    has_parent_data = start and start.is_update and not args.without_parent_data and SOURCES in parent_images
    if start and has_parent_data and isinstance(dataset, ImageDataset):
        parent_sources.add(dataset, args, parent_images, start)
    return dataset, split_domains(args, hparams, dataset, parent_images)


def _build_dataset(args: TrainArgs, hparams: Hparams) -> MultipleDomainDataset:
    # Some datasets draw their images from the seed.
    random_state.seed_everything(args.seed)
    return datasets.get_dataset_class(args.dataset)(args.data_dir, args.test_envs, hparams)


def domains_of(dataset: MultipleDomainDataset, own: DomainList) -> DomainList:
    """Returns the domains of a run's own data, followed by those that an update has added from its parent."""
    domains = dataset.index.domains if isinstance(dataset, ImageDataset) else []
    added = [visible(domain.name) for domain in domains if isinstance(domain, parent_sources.ParentSite)]
    return replace(own, names=own.names + added, short_names=own.short_names + added)


def split_domains(
    args: TrainArgs,
    hparams: Hparams,
    dataset: MultipleDomainDataset,
    parent_images: SeenImages | None = None,
    quiet: bool = False,
) -> list[Split]:
    """Returns each domain's split for a run with these targets, this trial and this parent."""
    if parent_images is None:
        parent_images = _parent_images(args, hparams)
    return make_splits(dataset, args, hparams, parent_images if hparams.get("inherit_split") else None, quiet=quiet)


def acting_defaults(
    args: TrainArgs,
    hparams: Hparams,
    dataset: MultipleDomainDataset,
    parent_images: SeenImages | None = None,
    splits: Sequence[Split] | None = None,
) -> frozenset[str]:
    """Returns the changed defaults that make this run, on this data, differ from what their former values give."""
    if parent_images is None:
        parent_images = _parent_images(args, hparams)
    acting = set()
    if balance.is_imbalanced(dataset, args.test_envs):
        if hparams["class_balanced"] == "auto":
            acting.add("class_balanced")
        if args.algorithm in lineage.ALGORITHMS and args.metric is None:
            acting.add("metric")
    for name in ("find_copies", "inherit_split") if parent_images else ("find_copies",):
        if not hparams.get(name):
            continue
        try:
            splits = splits or split_domains(args, hparams, dataset, parent_images, quiet=True)
            former_splits = split_domains(args, hparams | {name: False}, dataset, parent_images, quiet=True)
        except UserError:
            former_splits = None
        if not (splits and former_splits and are_equal(splits, former_splits)):
            acting.add(name)
    return frozenset(acting)


def _parent_images(args: TrainArgs, hparams: Hparams) -> SeenImages:
    parent = _parent_of(args, hparams) if hparams.get("inherit_split") else None
    return parent.seen_images if parent else {}


def _parent_of(args: TrainArgs, hparams: Hparams, needs_sources: bool = False) -> warm_start.Parent | None:
    """Returns the model that a run starts from. What its file does not list of its images, its data tells."""
    parent = warm_start.parent_of(args, hparams)
    if parent is None:
        return None
    seen, header = parent.seen_images, parent.header
    lacks_copies = hparams.get("find_copies") and seen_images.lacks_signatures(seen, header)
    lacks_relatives = hparams.get("inherit_split") and (lacks_copies or seen_images.lacks_groups(seen, header))
    if seen and not lacks_relatives and (SOURCES in seen or not needs_sources):
        return parent
    inherited = {key: rows.numpy() for key, rows in parent.saved["inherited_images"].items()}
    places = [origin.data_dir for origin in parent_sources.places(parent.origins[:1], args)]
    if args.dataset == header.args.dataset:
        places.append(args.data_dir)
    for place in dict.fromkeys(places):
        found = images_in_run_data(header, seen, inherited, place)
        if SOURCES in found:
            parent.seen_images = found | {SOURCES: seen.get(SOURCES, found[SOURCES])}
            parent.origins[0] = Origin(header.args.dataset, place, parent.origins[0].hparams)
            break
    return parent


def images_in_run_data(header: RunHeader, seen: SeenImages, inherited: SeenImages, data_dir: str | None) -> SeenImages:
    """Returns what a model has `seen`, with all that its run's data adds. It has `SOURCES` only if none is missing."""
    args, hparams = replace(header.args, data_dir=data_dir), header.hparams | {"labels_are_classes": True}
    listed = {key: rows for key, rows in seen.items() if key != SOURCES}
    try:
        dataset, splits = load_dataset(args, hparams, inherited, header.info.init_from)
        if not isinstance(dataset, ImageDataset):
            return listed
        cached = open_cache(dataset, hparams["image_size"])
    except (UserError, OSError):
        return listed
    domains = dataset.index.domains
    is_unchanged = fingerprints.data_of(args, dataset).same(header.identity.data)
    if is_unchanged:
        splits = [split.without(list(images.unreadable)) for split, images in zip(splits, cached, strict=True)]
    elif seen:
        # The digests find the images also in data that has changed.
        targets = {header.info.domains[env] for env in args.test_envs}
        args = replace(args, test_envs=[env for env, domain in enumerate(domains) if visible(domain.name) in targets])
        splits = [seen_images.split_as_seen(seen, domain) for domain in domains]
    else:
        return listed
    hparams |= {"find_copies": seen_images.lacks_signatures(seen, header)}
    found = seen_images.record(dataset, args, hparams, splits, listed)
    if not (is_unchanged or seen_images.are_all_in(seen, domains)):
        del found[SOURCES]
    return found
