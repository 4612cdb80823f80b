"""Splits results into what dashboards show: numbers, texts, histograms, pictures and videos."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxmetrics.results.kinds import Result, infer_kind
from jaxmetrics.results.record import Record
from jaxmetrics.results.writable import bin_values, elements, indexed, results_of
from jaxmetrics.writers.render.figures import confusion_matrix, line_plot
from jaxmetrics.writers.render.pictures import Picture, Video, draw
from jaxmetrics.writers.render.text import with_tables_as_text

MOST_CLASSES = 512

_BY_CLASS = "by_class"


class Bins(NamedTuple):
    """A histogram as dashboards take it, with one more edge than counts."""

    counts: np.ndarray
    edges: np.ndarray


Chart = int | float | str | Bins | Picture | Video


def dashboard_results(record: Record) -> Iterator[tuple[str, Result]]:
    """A record's keys and results, as `charts` takes them."""
    return with_tables_as_text(with_classes_pooled(record))


def with_classes_pooled(record: Record) -> Iterator[tuple[str, Result]]:
    """A record's results, with each score of very many classes as one series.

    A dashboard makes a chart of every name, and is unusable with thousands. Other arrays and keys
    are never pooled, however many they are: a user who logs them has asked for a curve of each.
    """
    # A score is one array, as in `by_class/f1`, or has a key for each name: `by_class/f1/cat`.
    scores = {key: _score_of(key) for key in record.kinds if _BY_CLASS in key}
    counts = collections.Counter(filter(None, scores.values()))
    named: dict[str, list[float | np.ndarray]] = {}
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


def charts_of(record: Record) -> Iterator[tuple[str, Chart]]:
    """All the charts of a record, each with its name."""
    for key, result in dashboard_results(record):
        yield from charts(key, result)


def charts(key: str, result: Result) -> Iterator[tuple[str, Chart]]:
    """The charts that show one result, each with its name."""
    value, kind, edges, labels = result
    if kind == "text":
        yield key, value if isinstance(value, str) else "\n".join(value)
    elif kind == "video" and infer_kind(value) == "video":
        yield key, Video(value)
    elif kind == "line":
        yield key, line_plot(value)
    elif kind == "confusion" and value.shape[-2:] == (len(labels) or value.shape[-1],) * 2:
        for index in np.ndindex(value.shape[:-2]):
            yield indexed(key, index), confusion_matrix(value[index], labels)
    elif kind in ("image", "video", "confusion"):
        yield key, draw(value)
    elif kind == "histogram":
        for index in np.ndindex(value.shape[:-1]):
            if value[index].any():
                yield indexed(key, index), _bins(value[index], edges)
    elif kind == "series":
        yield from _series(key, value)
    else:
        numbers = [(key, value)] if kind == "scalar" else elements(key, value)
        for name, number in numbers:
            yield name, int(number) if isinstance(number, bool) else number


def _series(key: str, items: np.ndarray | list[np.ndarray]) -> Iterator[tuple[str, Chart]]:
    """A series has no step for each value, so it is shown as their distribution at this step."""
    if isinstance(items, list):
        parts = {indexed(key, (number,)): item for number, item in enumerate(items)}
    else:
        parts = {indexed(key, index): items[:, *index] for index in np.ndindex(items.shape[1:])}
    for name, part in parts.items():
        if not np.isnan(part).all():
            yield name, draw(part) if part.ndim > 1 else _bins(*bin_values(np.atleast_1d(part)))


def _bins(counts: np.ndarray, edges: Sequence[float]) -> Bins:
    """Makes an under- or overflow that was used into a bin as wide as its neighbour."""
    below, above = (edges[1] - edges[0], edges[-1] - edges[-2]) if len(edges) > 1 else (1, 1)
    closed = np.array([edges[0] - below, *edges, edges[-1] + above])
    start, stop = (0 if counts[0] else 1), len(counts) - (0 if counts[-1] else 1)
    return Bins(counts[start:stop], closed[start : stop + 1])
