"""The figures of `plot` that need a run's weights."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from domainbed_ext.inference.commands.evaluate import error_auroc
from domainbed_ext.inference.loading import load_models
from domainbed_ext.inference.model import TrainedModel, check_finite
from domainbed_ext.inference.protected import protected_files
from domainbed_ext.inference.reports.curves import draw_coverage
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.inference.scoring import ScoredDomain, score_split
from domainbed_ext.reporting.render.figures import literal, new_figure
from domainbed_ext.runs.storage import outputs
from domainbed_ext.training.scorer import Output, Scored, Scorer
from domainbed_ext.utils.progress import progress

_TSNE_IMAGES_PER_DOMAIN = 400
_MAX_LEGEND_ENTRIES = 20
_HISTOGRAM_BINS = 40
_TITLE_WIDTH = 45


def tsne(runs: Sequence[Path], data_dir: str | None, written: Sequence[Path] = ()) -> Figure:
    """Returns CMCL's Figure 7: a column for each run, with its features coloured by domain above and by class below."""
    figure, axes = new_figure(2, len(runs), width=4.2 + 2 / len(runs), height=4)
    for column, run in enumerate(runs):
        splits = _open_splits(run, data_dir, written)
        class_names = splits.model.class_names
        scored, envs = _sample_features(splits)
        embedding = TSNE(perplexity=min(30, (len(envs) - 1) / 3), random_state=0)
        points = embedding.fit_transform(scored.features.float().numpy())

        by_domain, by_class = axes[:, column]
        _scatter(by_domain, points, envs, [splits.title(env) for env in range(len(splits.names))])
        _scatter(by_class, points, scored.labels.numpy(), class_names)
        by_domain.set_title(_title(splits.model), fontsize=10)
        # Runs may have different targets, so each has its own legend of the domains.
        by_domain.legend(frameon=False, fontsize=8, markerscale=2, ncols=2, loc="upper center", bbox_to_anchor=(0.5, 0))
        if column == len(runs) - 1 and len(class_names) <= _MAX_LEGEND_ENTRIES:
            by_class.legend(frameon=False, fontsize=8, markerscale=2, loc="center left", bbox_to_anchor=(1, 0.5))
    axes[0, 0].set_ylabel("By domain")
    axes[1, 0].set_ylabel("By class")
    return figure


def uncertainty(runs: Sequence[Path], data_dir: str | None, written: Sequence[Path] = ()) -> Figure:
    """Returns a row for each run: the distribution of its uncertainty, and the accuracy of its surest answers."""
    figure, axes = new_figure(len(runs), 2, width=5, height=3.6)
    for (histogram_axes, coverage_axes), run in zip(axes, runs, strict=True):
        splits = _open_splits(run, data_dir, written)
        curves = _score_sources_and_targets(splits)
        log_uncertainties = {}
        for name, domains in curves.items():
            values = np.concatenate([domain.uncertainty for domain in domains])
            log_uncertainties[name] = np.log10(values.clip(1e-300))
        bins = np.histogram_bin_edges(np.concatenate(list(log_uncertainties.values())), _HISTOGRAM_BINS)

        for name, values in log_uncertainties.items():
            histogram_axes.hist(values, bins, density=True, alpha=0.55, label=literal(name))
            correct = np.concatenate([domain.predictions.correct for domain in curves[name]])
            auroc = error_auroc(values, correct)
            label = name if auroc is None else f"{name} (error AUROC {auroc:.2f})"
            draw_coverage(coverage_axes, values, correct, literal(label))

        measure = "the uncertainty mass" if splits.model.uncertainty_measure == "mass" else "1 - top probability"
        histogram_axes.set(xlabel=f"log10 of {measure}", ylabel="Density")
        histogram_axes.set_title(_title(splits.model), fontsize=10)
        histogram_axes.legend(frameon=False, fontsize=8)
        coverage_axes.legend(frameon=False, fontsize=8)
    return figure


def _open_splits(run: Path, data_dir: str | None, written: Sequence[Path]) -> RunSplits:
    """Loads a run's model and splits, and raises if a file that will be `written` is one of its inputs."""
    (model,) = load_models([run], in_run_precision=True)
    splits = RunSplits(model, data_dir)
    outputs.check(written, [*protected_files([run], [model]), *splits.input_files()])
    return splits


def _sample_features(splits: RunSplits) -> tuple[Scored, np.ndarray]:
    """Returns the features and labels of a sample of each domain's images, and the number of each image's domain."""
    algorithm = splits.model.algorithm
    scorer = Scorer([algorithm], splits.model.device)
    domains = []
    with progress("Computing features", " images") as bar:
        for env in splits.envs():
            batches = splits.batches(env, _TSNE_IMAGES_PER_DOMAIN)
            domains.append(scorer.score(lambda x: Output(features=algorithm.extract_features(x)), batches, bar))
    scored = Scored.concatenate(domains)
    check_finite(scored.features)
    return scored, np.repeat(splits.envs(), [len(domain.labels) for domain in domains])


def _score_sources_and_targets(splits: RunSplits) -> dict[str, list[ScoredDomain]]:
    """Returns the domains of each curve by its label: all sources together, and then each target."""
    domains = {env: score_split(splits, env, as_recorded=True) for env in splits.envs()}
    curves = {"source validation": [domain for env, domain in domains.items() if env not in splits.targets]}
    for env in sorted(domains.keys() & set(splits.targets)):
        curves[f"unseen: {splits.names[env]}"] = [domains[env]]
    return curves


def _title(model: TrainedModel) -> str:
    backbone = model.info.backbone.partition(" (SHA-256")[0]
    lines = f"{model.args.algorithm} on {model.info.title}", f"{backbone}, step {model.step:,}"
    return literal(*(part for line in lines for part in textwrap.wrap(line, _TITLE_WIDTH)))


def _scatter(axes: Axes, points: np.ndarray, categories: np.ndarray, names: Sequence[str]) -> None:
    """Draws the points with a colour for each category."""
    palette = matplotlib.colormaps["tab10" if len(names) <= 10 else "tab20"]
    for category in np.unique(categories):
        x, y = points[categories == category].T
        colour = palette(category % palette.N)
        axes.scatter(x, y, s=7, color=colour, alpha=0.7, linewidths=0, label=literal(names[category]))
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
