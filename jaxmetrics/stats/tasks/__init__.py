"""Metrics that score a model's predictions against labels or targets."""

from jaxmetrics.stats.tasks.accuracy import Accuracy

__all__ = ["Accuracy"]
