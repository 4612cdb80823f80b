"""Moved to `charts.py`."""

from jaxmetrics.writers.render.charts import with_classes_pooled

__all__ = ["with_classes_pooled"]
