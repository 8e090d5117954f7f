"""Training-domain validation within one run. The loop and the tables both choose with this."""

from collections.abc import Sequence

from domainbed_ext.run_folder import Record, RunHeader


def environment_count(record: Record) -> int:
    count = 0
    while f"env{count}_out_acc" in record:
        count += 1
    return count


def source_weights(header: RunHeader, record: Record) -> dict[int, float]:
    """Each source domain's weight in the validation accuracy: equal, or by its images when pooled."""
    pooled = header.hparams.get("validation") == "pooled" and header.info
    return {
        env: header.info["validation_counts"][env] if pooled else 1
        for env in range(environment_count(record))
        if env not in header.args.test_envs and record[f"env{env}_out_acc"] is not None
    }


def validation_accuracy(record: Record, weights: dict[int, float], prefix: str = "") -> float:
    return sum(record[f"{prefix}env{env}_out_acc"] * weight for env, weight in weights.items()) / sum(weights.values())


def select_record(header: RunHeader, records: Sequence[Record]) -> tuple[Record, float]:
    """The earliest record with the best source validation accuracy, and that accuracy."""
    weights = source_weights(header, records[0])
    best = max(records, key=lambda record: validation_accuracy(record, weights))
    return best, validation_accuracy(best, weights)
