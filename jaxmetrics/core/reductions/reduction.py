"""Moved to `passes`."""

from jaxmetrics.core.reductions.passes import exact_sum

__all__ = ["exact_sum"]
