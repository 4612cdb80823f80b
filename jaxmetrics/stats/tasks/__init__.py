"""Metrics that score a model's predictions against labels or targets."""

from jaxmetrics.stats.tasks.accuracy import Accuracy
from jaxmetrics.stats.tasks.auc import Auc
from jaxmetrics.stats.tasks.calibration import Calibration
from jaxmetrics.stats.tasks.classification import Classification
from jaxmetrics.stats.tasks.regression import Regression

__all__ = ["Accuracy", "Auc", "Calibration", "Classification", "Regression"]
