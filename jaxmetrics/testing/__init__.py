"""Checks that any metric, yours included, follows the rules that `Metrics` relies on."""

from jaxmetrics.testing.laws import check_metric

__all__ = ["check_metric"]
