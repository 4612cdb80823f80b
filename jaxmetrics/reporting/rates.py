"""Throughput: how fast totals grow between two reports."""

from typing import Any

import numpy as np

from jaxmetrics.reporting.request import RATE_SUFFIX, Request
from jaxmetrics.results.kinds import Flat, values_of
from jaxmetrics.results.record import RunId


class RateMeter:
    """Remembers each total and when it was ready. Nothing is stored, so a restart begins anew."""

    def __init__(self) -> None:
        self._previous: dict[tuple[str, RunId], dict[str, tuple[Any, float]]] = {}

    def measure(
        self, results: Flat, run: RunId, request: Request, now: float, is_newest: bool
    ) -> dict[str, Any]:
        """The requested rates, which are NaN where they cannot be known."""
        if not request.rates and (request.prefix, run) not in self._previous:
            return {}
        previous = self._previous.setdefault((request.prefix, run), {})
        rates, values = {}, values_of(results)
        for key, lifetime in request.rates.items():
            before, then = previous.get(key, (0, now))
            gain = values[key] - before if lifetime else values[key]
            # With a time axis, we know when the last record was ready, but not the others.
            known = now > then and is_newest and (lifetime or "time" not in request.axes)
            rewound = lifetime and np.any(gain < 0)
            rates[key + RATE_SUFFIX] = gain / (now - then if known and not rewound else np.nan)
        if is_newest:
            # A report that asks for no rate still resets interval totals.
            for key in (request.rates.keys() | previous.keys()) & values.keys():
                previous[key] = values[key], now
        return rates
