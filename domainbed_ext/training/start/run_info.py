"""Gathers the facts for a new run's header."""

from collections.abc import Sequence

import numpy as np
import torch

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.datasets import DomainList, ImageDataset, MultipleDomainDataset, balance
from domainbed_ext.datasets.checks import overlap
from domainbed_ext.datasets.index import Index, Split
from domainbed_ext.datasets.loader.batches import RunData
from domainbed_ext.runs.formats import versions
from domainbed_ext.runs.header import Majority, RunInfo
from domainbed_ext.runs.identity import Identity
from domainbed_ext.runs.parent import StartingModel
from domainbed_ext.training.speed import devices, feature_cache
from domainbed_ext.training.start import fingerprints
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.utils.text import visible
from domainbed_ext.version import __version__


def describe(
    config: RunConfig,
    domains: DomainList,
    dataset: MultipleDomainDataset,
    identity: Identity,
    data: RunData,
    algorithm: Algorithm,
    start: StartingModel | None,
) -> RunInfo:
    """Returns what is known about a run before its first step. `RunContext` adds the speed settings and the lineage."""
    args, splits, older = config.args, data.splits, config.older_run
    source_splits = {domains.names[env]: split for env, split in enumerate(splits) if env not in args.test_envs}
    seeded_sources = [name for name, split in source_splits.items() if split.stand_in_holdout]
    index = dataset.index if isinstance(dataset, ImageDataset) else None
    copied_counts, unseen_classes = ([], []) if index is None else overlap.target_overlap(index, splits, args.test_envs)
    plugin_code = fingerprints.imported_code(config)
    return RunInfo(
        format_version=versions.RECORDS.version,
        package_version=__version__,
        title=domains.title,
        environments=list(domains.short_names),
        domains=list(domains.names),
        counts=data.counts,
        validation_counts=[len(split.out) for split in splits],
        inner_counts=[len(split.inner) for split in splits],
        copied_counts=copied_counts,
        unseen_classes=unseen_classes,
        fingerprint=identity.data.content,
        size_fingerprint=identity.data.sizes,
        stand_in_holdout=max(split.stand_in_holdout for split in splits),
        stand_in_domains=seeded_sources if len(seeded_sources) < len(source_splits) else [],
        split_passed_over=False,
        grouped=index is not None and any(domain.groups is not None for domain in index.domains),
        not_validated={name: list(split.not_validated) for name, split in source_splits.items() if split.not_validated},
        not_trained={name: list(split.not_trained) for name, split in source_splits.items() if split.not_trained},
        left_out_of_sources=sum(split.left_out for split in splits),
        majority=_majority(index, splits, args.test_envs) if index and config.is_own_data else None,
        backbone=config.backbone,
        trained_parameters=_trained_parameters(algorithm),
        # A derived run has no network until its parents are loaded.
        cached_prefix=not args.parents and feature_cache.is_cached(algorithm, dataset, config.hparams),
        restyled=list(getattr(algorithm, "aligned_stages", [])),
        min_sources=algorithm.MIN_SOURCES,
        steps=config.steps,
        default_steps=config.default_steps,
        gradient_steps=config.gradient_steps,
        checkpoint_freq=config.checkpoint_freq,
        chosen=sorted(config.setting.chosen),
        drawn=sorted(config.setting.drawn or ()),
        acting=sorted(identity.acting or ()),
        older_defaults=older is not None,
        balances_selection=older.info.balances_selection if older else balance.is_imbalanced(dataset, args.test_envs),
        device=devices.describe(data.device),
        precision="fp32",
        speed={},
        plugin_source=plugin_code.digest,
        plugin_modules=plugin_code.modules,
        lineage=None,
        init_from=start,
    )


def _majority(index: Index, splits: Sequence[Split], targets: Sequence[int]) -> Majority:
    trained, scored = [], []
    for env, (domain, split) in enumerate(zip(index.domains, splits, strict=True)):
        scored.append(domain.labels[split.inner if env in targets else split.out])
        if env not in targets:
            trained.append(domain.labels[split.inner])
    label = np.bincount(np.concatenate(trained)).argmax()
    shares = [float((labels == label).sum() / max(len(labels), 1)) for labels in scored]
    return Majority(visible(index.classes[label]), shares)


def _trained_parameters(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
