"""Throughput: how fast totals grow between two reports."""

from typing import Any

import numpy as np

from jaxmetrics.reporting.drafts import Draft
from jaxmetrics.reporting.request import RATE_SUFFIX, Request, Run


class Rates:
    """Remembers each total and when it was ready. Nothing is stored, so a restart begins anew."""

    def __init__(self) -> None:
        self._previous: dict[tuple[str, Run], dict[str, tuple[Any, float]]] = {}

    def measure(self, draft: Draft, request: Request, now: float) -> dict[str, Any]:
        """The requested rates, which are NaN where they cannot be known."""
        values = draft.results.values
        previous = self._previous.setdefault((request.prefix, draft.run), {})
        rates = {}
        for key, lifetime in request.rates.items():
            before, then = previous.get(key, (0, now))
            gain = values[key] - before if lifetime else values[key]
            # A history shows when its last record was ready, but not when the others were.
            timed = now > then and draft.is_newest and (lifetime or not draft.in_history)
            rewound = lifetime and np.any(gain < 0)
            rates[key + RATE_SUFFIX] = gain / (now - then if timed and not rewound else np.nan)
        if draft.is_newest:
            # A report that asks for no rate still resets interval totals.
            for key in (request.rates.keys() | previous.keys()) & values.keys():
                previous[key] = values[key], now
        return rates
