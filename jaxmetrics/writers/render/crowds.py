"""Keeps the scores of thousands of classes to one chart for each score.

A dashboard makes a chart of every name that it is given, and becomes unusable with thousands. So
past `MOST_CLASSES`, a score under `by_class` is shown as its distribution over the classes. Files
keep every number. Other arrays and keys are never pooled, however many they are: a user who logs
them has asked for a curve of each.
"""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmetrics.results.kinds import Result
from jaxmetrics.results.record import Record
from jaxmetrics.results.writable import results_of

MOST_CLASSES = 512

_BY_CLASS = "by_class"


def with_classes_pooled(record: Record) -> Iterator[tuple[str, Result]]:
    """A record's results, with each score of very many classes as one series."""
    # A score is one array, as in `by_class/f1`, or has a key for each name: `by_class/f1/cat`.
    scores = {key: _score_of(key) for key in record.kinds if _BY_CLASS in key}
    counts = collections.Counter(filter(None, scores.values()))
    named: dict[str, list[Any]] = {}
    for key, result in results_of(record):
        score = scores.get(key)
        if not score or result.kind not in ("scalar", "array"):
            yield key, result
        elif counts[score] > MOST_CLASSES:
            named.setdefault(score, []).append(result.value)
        elif np.size(result.value) > MOST_CLASSES:
            yield key, Result(result.value.ravel(), "series")
        else:
            yield key, result
    for score, values in named.items():
        yield score, Result(np.concatenate(values, axis=None), "series")


def _score_of(key: str) -> str | None:
    """The key up to the name of its score, if it lies under `by_class`."""
    parts = key.split("/")
    return "/".join(parts[: parts.index(_BY_CLASS) + 2]) if _BY_CLASS in parts[:-1] else None
