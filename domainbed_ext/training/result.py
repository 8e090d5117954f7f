"""A run's result, and the lines with which a run ends."""

from dataclasses import dataclass, field
from pathlib import Path

from domainbed_ext.errors import examples
from domainbed_ext.runs import metrics, parent, selection
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.records import IN, OUT, Record, score_key
from domainbed_ext.training import update_report


@dataclass(frozen=True)
class TrainResult:
    """A run's scores at the step that source validation selected. The built-in metrics are shares, from 0 to 1.

    Attributes:
        folder: The run's folder.
        step: The selected step. It is -1 if an update has kept its parent.
        metric: The metric that selected it.
        validation: That metric's value on the source domains.
        scores: The test scores, by the name of the target domain and then by metric.
        notes: The sentences that are printed after the scores.
        recalls: For an update, by "old" or "new" sites and then by class: the number of validation `images`, and the
            recall `before` and `after`.
    """

    folder: Path
    step: int
    metric: str
    validation: float
    scores: dict[str, dict[str, float | None]]
    notes: list[str] = field(default_factory=list, repr=False)
    recalls: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict, repr=False)

    @property
    def kept_parent(self) -> bool:
        """Whether the run is an update whose selected model is its parent, unchanged."""
        return self.step == parent.PARENT_STEP

    def __fspath__(self) -> str:
        """Lets the result stand for its folder, wherever a function takes a run or a model."""
        return str(self.folder)

    def __str__(self) -> str:
        metric = metrics.get_metric(self.metric)
        selected = "the parent" if self.kept_parent else f"step {self.step:,}"
        lines = [f"Selected {selected}: source validation {metric.title} {metric.text(self.validation)}."]
        for name, scores in self.scores.items():
            value = scores[self.metric]
            text = "none" if value is None else metric.text(value)
            lines.append(f"Target domain {name}: test {metric.title} {text}.")
        if not self.scores and not self.recalls:
            lines.append(
                f"No domain was held out, so there is no test {metric.title}. The validation score is no evidence "
                "about a new site."
            )
        return "\n".join(lines + self.notes)


def result_of(folder: Path, header: RunHeader, records: list[Record], has_default_target: bool) -> TrainResult:
    """Returns the result of a run with these records."""
    selected, validation = selection.select_record(header, records, metrics.get_metric(header.metric))
    scores = {}
    for env in header.args.test_envs:
        scores[header.info.domains[env]] = {name: selected.get(score_key(env, IN, name)) for name in metrics.METRICS}
    notes = _against_the_majority(header, selected)
    if selected.get("never_predicted"):
        notes.append(f"The model never predicts {examples(selected['never_predicted'])} on the validation images.")
    if has_default_target:
        notes.append(
            f"By default {examples(list(scores))} was held out and did not train the model. To train on all sites, "
            "give --test_envs with no value (in Python, test_envs=[]), and another --output_dir."
        )
    recalls = {}
    if parent.is_update(records):
        recalls = update_report.recalls(records[0], selected)
        notes += update_report.table(recalls) + update_report.verdict(records, selected)
    return TrainResult(folder, selected["step"], header.metric, validation, scores, notes, recalls)


def _against_the_majority(header: RunHeader, selected: Record) -> list[str]:
    """Returns lines that set the scores beside those of always answering the sources' commonest class."""
    majority = header.info.majority
    if majority is None:
        return []
    # The baseline is averaged over the sources as the scores are.
    record = selected | {score_key(env, OUT, "baseline"): majority.shares[env] for env in header.sources}
    names = metrics.ACCURACY, metrics.BALANCED_ACCURACY
    figures = {"In validation": [selection.validation_scores(header, [record], n)[0] for n in (*names, "baseline")]}
    for env in header.args.test_envs:
        scores = [selected[score_key(env, IN, name)] for name in names]
        figures[f"On {header.info.domains[env]}"] = [*scores, majority.shares[env]]
    return [
        f"{place}: accuracy {accuracy:.1%}, balanced accuracy {balanced:.1%}, majority baseline {baseline:.1%} "
        f"(always {majority.name})."
        for place, (accuracy, balanced, baseline) in figures.items()
    ]
