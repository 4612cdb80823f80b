"""Reads one run back, with every kind of result and no optional package."""

import collections
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxmetrics.core.keys import join
from jaxmetrics.results.kinds import Result
from jaxmetrics.runs import storage
from jaxmetrics.runs.finding import TRAINER_STATE, Source, find_sources, nothing_found
from jaxmetrics.runs.formats import jsonl
from jaxmetrics.runs.logs import Curves
from jaxmetrics.runs.storage import Location

_EDGES = "_edges"
_HEAD = re.compile(rb'\{"version":\d+,"step":(-?\d+)')


def read_run(folder: str | os.PathLike[str]) -> Curves:
    """Reads one run, even while it is still being written.

    The log of the `Jsonl` writer gives every kind of result. Any other log that `read_runs` takes
    gives its numbers; a CSV file needs pandas, and event files need tensorboard. For many runs and
    their configs in one table, see `read_runs`.

    Args:
        folder: The run's folder or its log, as a path or a URL.

    Returns:
        A dict of `(steps, values)` by key, as NumPy arrays in the order of writing. `values[i]` was
        written at `steps[i]`, and steps at which a key had no data are left out. Integers stay
        exact. Texts, and values that differ in shape, come as arrays of objects. A histogram's
        edges are under `_edges/<key>`.

    Raises:
        FileNotFoundError: There is no log in the folder.
        ValueError: A line is damaged, or in a newer format. An unfinished last line, as a crash
            leaves it, is passed over.

    Example:
        >>> with jm.Reporter([jm.writers.Jsonl("runs/one")]) as reporter:
        ...     reporter.write({"loss": 4.0}, 10)
        ...     reporter.write({"loss": 3.0}, 20)
        >>> jm.read_run("runs/one")
        {'loss': (array([10, 20]), array([4., 3.]))}
    """
    source = _only_source(storage.locate(folder))
    lines = source.our_lines()
    if lines is None:
        log = source.read("step")
        return {key: (x.copy(), y) for key, (x, y) in (log.curves | log.copies).items()}
    steps, values = collections.defaultdict(list), collections.defaultdict(list)
    for step, key, result in _results(enumerate(lines, 1), source.files[0], source.files[0].parent):
        steps[key].append(step)
        values[key].append(result.value)
        if result.edges:
            steps[join(_EDGES, key)].append(step)
            values[join(_EDGES, key)].append(np.array(result.edges))
    return {key: (_stack(steps[key]), _stack(values[key])) for key in steps}


def results_in(
    source: Source, kinds: Sequence[str], most_lines: int, holds: Callable[[int], bool]
) -> Iterator[tuple[int, str, Result]]:
    """The step, key and result of a sample of the results of some kinds, in the order of writing.

    Of the lines that have the same such keys and a step for which `holds` is true, it reads
    `most_lines` that are evenly spaced and end with the last. Only the `Jsonl` writer's log has
    any. Large arrays are left out.
    """
    markers = [f'":"{kind}"'.encode() for kind in kinds]
    kinds_of_keys = re.compile(b'"[^"]*(?:%s)' % b"|".join(markers))
    alike = collections.defaultdict(list)
    for number, line in enumerate(source.our_lines() or (), 1):
        if (head := _HEAD.match(line)) and not holds(int(head[1])):
            continue
        start = line.rfind(b'"kinds":{')  # it follows the numbers, which are slow to search
        if start >= 0 and any(marker in line[start:] for marker in markers):
            alike[tuple(kinds_of_keys.findall(line, start))].append((number, line))
    sample = {
        lines[round(at)]
        for lines in alike.values()
        for at in np.linspace(len(lines) - 1, 0, most_lines)
    }
    for step, key, result in _results(sorted(sample), source.files[0], None):
        if result.kind in kinds and holds(step):
            yield step, key, result


def _only_source(root: Location) -> Source:
    """The run in a folder, or an error that says what is there instead."""
    own = find_sources(root, recursive=False)
    if len(own) == 1 and not own[0].may_be_no_log:
        return own[0]
    sources = find_sources(root)
    if len(sources) == len(own) == 2:  # a log of the user's own goes before a Trainer's
        sources = [source for source in own if source.files[0].name != TRAINER_STATE]
    if len(sources) == 1 and (own or not sources[0].name):
        return sources[0]
    if not sources:
        raise nothing_found(root)
    names = ", ".join(source.name for source in sources[:8]) + (", ..." if sources[8:] else "")
    first = sources[0].files[0] if sources[0].may_be_no_log else sources[0].files[0].parent
    raise FileNotFoundError(
        f"{root} has no run of its own, only runs in {'files' if own else 'subfolders'}: {names}. "
        f"Read them all with read_runs, or one at a time, as in read_run({str(first)!r})."
    )


def _results(
    lines: Iterable[tuple[int, bytes]], log: Location, folder: Location | None
) -> Iterator[tuple[int, str, Result]]:
    def read(batch: list[jsonl.Line]) -> list[tuple[int, str, Result]]:
        return [(x["step"], *result) for x in batch for result in jsonl.results_in(x, folder)]

    whole = ((number, data) for number, data in lines if not jsonl.is_torn(data))
    while batch := dict(itertools.islice(whole, jsonl.LINES_AT_ONCE)):
        yield from jsonl.decode(batch, log, read)


def _stack(values: list[Any]) -> np.ndarray:
    """One array of numbers if that changes no value, or else an array of objects."""
    if all(isinstance(value, int | float) for value in values):
        array = np.array(values)
        if array.tolist() == values:
            return array
    elif all(isinstance(value, np.ndarray) and value.shape == values[0].shape for value in values):
        return np.stack(values)
    return np.fromiter(values, object, len(values))
