"""Logging from any depth. `tap` marks a value in the jaxpr, and `collect` threads a state to it."""

from jaxmetrics.taps.calls import tap
from jaxmetrics.taps.collection import collect
from jaxmetrics.taps.optimizers import watch

__all__ = ["collect", "tap", "watch"]
