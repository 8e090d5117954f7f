"""Figures that need a run's weights."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from domainbed_ext.inference.evaluate import draw_coverage, error_auroc
from domainbed_ext.inference.labelled import score_split
from domainbed_ext.inference.model import TrainedModel, files_of, finite, load_tuned
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.reporting.render.figures import literal, new_figure
from domainbed_ext.runs import outputs

_TSNE_IMAGES_PER_DOMAIN = 400
_MAX_LEGEND_ENTRIES = 20


@torch.no_grad()
def tsne(runs: Sequence[Path], data_dir: str | None, written: Sequence[Path] = ()) -> Figure:
    """CMCL's Figure 7: a column per run, coloured by domain above and by class below."""
    figure, axes = new_figure(2, len(runs), width=4.2 + 2 / len(runs), height=4)
    for column, run in enumerate(runs):
        model, splits = _open(run, data_dir, written, takes_prefixes=False)
        batches = [
            (env, model.features(x), y)
            for env in splits.domains()
            for x, y in splits.batches(env, _TSNE_IMAGES_PER_DOMAIN)
        ]
        features = finite(torch.cat([z for _, z, _ in batches])).cpu().numpy()
        points = TSNE(perplexity=min(30, (len(features) - 1) / 3), random_state=0).fit_transform(features)
        envs = np.concatenate([np.full(len(y), env) for env, _, y in batches])
        labels = torch.cat([y for _, _, y in batches]).cpu().numpy()
        _scatter(axes[0, column], points, envs, [splits.label(env) for env in range(len(splits.names))])
        _scatter(axes[1, column], points, labels, model.class_names)
        axes[0, column].set_title(_title(model), fontsize=10)
        # Runs may have different targets, so each has its own key to the domains.
        axes[0, column].legend(
            frameon=False, fontsize=8, markerscale=2, ncols=2, loc="upper center", bbox_to_anchor=(0.5, 0)
        )
        if column == len(runs) - 1 and len(model.class_names) <= _MAX_LEGEND_ENTRIES:
            axes[1, column].legend(frameon=False, fontsize=8, markerscale=2, loc="center left", bbox_to_anchor=(1, 0.5))
    axes[0, 0].set_ylabel("By domain")
    axes[1, 0].set_ylabel("By class")
    return figure


def uncertainty(runs: Sequence[Path], data_dir: str | None, written: Sequence[Path] = ()) -> Figure:
    """A row per run: the uncertainty's distribution, and the accuracy of the least uncertain images."""
    figure, axes = new_figure(len(runs), 2, width=5, height=3.6)
    for (histogram, coverage), run in zip(axes, runs, strict=True):
        model, splits = _open(run, data_dir, written, takes_prefixes=True)
        scored = {env: score_split(model, splits, env) for env in splits.domains()}
        groups = {"source validation": [scored[env] for env in scored if env not in splits.targets]}
        groups |= {f"unseen: {splits.names[env]}": [scored[env]] for env in splits.targets}
        values = {
            name: np.log10(np.concatenate([s.prediction.uncertainty.numpy() for s in group]).clip(1e-300))
            for name, group in groups.items()
        }
        bins = np.histogram_bin_edges(np.concatenate(list(values.values())), 40)
        for name, group in groups.items():
            histogram.hist(values[name], bins, density=True, alpha=0.55, label=literal(name))
            correct = np.concatenate([s.correct for s in group])
            auroc = error_auroc(values[name], correct)
            label = literal(name) + ("" if auroc is None else f" (error AUROC {auroc:.2f})")
            draw_coverage(coverage, values[name], correct, label)
        has_mass = model.algorithm.uncertainty_mass(torch.zeros(1, 2)) is not None
        histogram.set(
            xlabel=f"log10 of {'the uncertainty mass' if has_mass else '1 - top probability'}", ylabel="Density"
        )
        histogram.set_title(_title(model), fontsize=10)
        for panel in (histogram, coverage):
            panel.legend(frameon=False, fontsize=8)
    return figure


def _open(
    run: Path, data_dir: str | None, written: Sequence[Path], takes_prefixes: bool
) -> tuple[TrainedModel, RunSplits]:
    """The files that will be `written` must be none of the run's images."""
    (model,) = load_tuned([run], None, as_trained=True)
    splits = RunSplits(model, data_dir, takes_prefixes)
    outputs.check(written, itertools.chain(files_of([run], [model]), splits.files()))
    return model, splits


def _title(model: TrainedModel) -> str:
    return literal(f"{model.args.algorithm} on {model.info['title']}\n{model.info['backbone']}, step {model.step:,}")


def _scatter(panel: Any, points: np.ndarray, groups: np.ndarray, names: Sequence[str]) -> None:
    palette = matplotlib.colormaps["tab10" if len(names) <= 10 else "tab20"]
    for group in np.unique(groups):
        colour = palette(group % palette.N)
        panel.scatter(
            *points[groups == group].T, s=7, color=colour, alpha=0.7, linewidths=0, label=literal(names[group])
        )
    panel.set(xticks=[], yticks=[])
    panel.spines[:].set_visible(False)
