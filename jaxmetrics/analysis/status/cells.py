"""The status table's numbers as short texts, which the terminal and the page share."""

import math

from jaxmetrics.analysis.status.progress import Status
from jaxmetrics.results.text import number_text

MISSING = "-"


def step(row: Status) -> str:
    """The newest step."""
    return MISSING if row.step is None else number_text(row.step)


def speed(row: Status) -> str:
    """The steps per second, to three digits."""
    rounded = float(f"{row.steps_per_second:.3g}")
    return number_text(int(rounded) if rounded.is_integer() else rounded)


def silence(row: Status) -> str:
    """The time since the newest record, in the largest unit of which there are two."""
    if math.isnan(row.silent_seconds):
        return MISSING
    for unit, seconds in (("d", 86_400), ("h", 3600), ("min", 60)):
        if row.silent_seconds >= 2 * seconds:
            return f"{row.silent_seconds // seconds:.0f} {unit}"
    return f"{int(row.silent_seconds)} s"


def value(row: Status, key: str) -> str:
    """The newest value of a key."""
    return number_text(row.values.get(key, math.nan))
