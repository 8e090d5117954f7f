"""The lines with which a run opens."""

import json
import textwrap
from collections.abc import Sequence
from typing import Any

import torch

from domainbed_ext.errors import counted, examples
from domainbed_ext.runs import equivalence
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.version import __version__

_WIDTH = 100
_ITEMS_SHOWN = 10
# The arguments that count as settings here.
_ARGUMENTS = ("checkpoint_freq", "holdout_fraction", "task", "uda_holdout_fraction", "metric")
# Other lines give these hyperparameters.
_SHOWN_ELSEWHERE = {"backbone", "weights", "resnet18", "resnet50_augmix", "image_size", "split", "class_order"}


def introduce(context: RunContext) -> str:
    """Returns a few short lines: what trains, on what, and the settings that differ from the defaults."""
    header, dataset = context.header, context.dataset
    args, info = header.args, header.info
    sample = str(args.hparams_seed) if args.hparams_seed else "0 (the defaults)"
    size = " x ".join(map(str, dataset.input_shape))
    lines = [
        f"Training {args.algorithm} on {info.title} for {counted(info.steps, 'step')}.",
        f"Trial {args.trial_seed}, hyperparameter sample {sample}, seed {args.seed}.",
        f"Sources: {_domains(header, header.sources)}. Target: {_domains(header, args.test_envs)}.",
        f"Classes: {examples(dataset.class_names, _ITEMS_SHOWN)}. Split: {_split(header)}.",
        f"Backbone: {info.backbone}, with inputs of {size}.",
    ]
    if context.parent:
        sources = "without" if args.without_parent_data else "with"
        lines.append(f"Updates the {context.parent.header.args.algorithm} of {args.init_from}, {sources} its sources.")
    elif args.init_from:
        lines.append(f"Starts from the model of {args.init_from}.")
    if header.trained_part:
        lines.append(f"Trained: {header.trained_part}.")
    why_erm = equivalence.why_erm(header)
    if why_erm:
        lines.append(f"This run equals ERM, because {why_erm}.")
    changed = _changed_hparams(context.config) | {name: args.given[name] for name in _ARGUMENTS if name in args.given}
    if changed:
        settings = ", ".join(f"{name}={_short(value)}" for name, value in sorted(changed.items()))
        text = f"Changed from the defaults: {settings}."
        lines += textwrap.wrap(text, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    lines.append(f"Device: {info.device}, with domainbed_ext {__version__} and torch {torch.__version__}.")
    return "\n".join(lines)


def _domains(header: RunHeader, envs: Sequence[int]) -> str:
    described = [f"{header.info.domains[env]} ({header.info.counts[env]:,})" for env in envs]
    return examples(described, _ITEMS_SHOWN) or "none"


def _split(header: RunHeader) -> str:
    info = header.info
    if info.stand_in_holdout and not info.stand_in_domains:
        return f"seeded, with {info.stand_in_holdout:.0%} for validation, in place of the official one"
    split = "official" if header.protocol == "official" else "DomainBed's"
    if info.grouped:
        split += ", by group"
    if info.stand_in_domains:
        split += f" (seeded for {examples(info.stand_in_domains)})"
    return split


def _changed_hparams(config: RunConfig) -> dict[str, Any]:
    """Returns the hyperparameters that were given or sampled, and are not at their defaults."""
    names = (config.overrides.keys() | (config.setting.drawn or set())) & config.space.keys()
    return {
        name: config.hparams[name]
        for name in names - _SHOWN_ELSEWHERE
        if name in config.hparams and config.hparams[name] != config.space[name].default
    }


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
