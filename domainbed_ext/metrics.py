"""For plugins: metrics."""

from domainbed_ext.runs.metrics import METRICS, Predictions, register_metric

__all__ = ["METRICS", "Predictions", "register_metric"]
