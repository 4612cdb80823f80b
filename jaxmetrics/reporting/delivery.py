"""Finishes drafts as records, and hands them to callbacks and writers."""

import collections
import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxmetrics.core import keys
from jaxmetrics.core.record import Record, Writer
from jaxmetrics.core.results import HostResults, nest_sorted
from jaxmetrics.host import processes
from jaxmetrics.reporting.drafts import Draft
from jaxmetrics.reporting.rates import Rates
from jaxmetrics.reporting.request import Request, Run
from jaxmetrics.reporting.snapshots import frozen, on_host
from jaxmetrics.reporting.worker import Failures

Callback = Callable[[Record], Mapping[Any, Any] | None]


class Arrival(NamedTuple):
    """Drafts, and when they were ready."""

    drafts: list[Draft]
    request: Request
    to_writers: bool
    clock: float
    time: float

    @classmethod
    def now(cls, drafts: list[Draft], request: Request, to_writers: bool) -> "Arrival":
        return cls(drafts, request, to_writers, time.perf_counter(), time.time())


class Delivery:
    """Runs on one thread. An error in a callback or writer stops nothing else."""

    def __init__(
        self, writers: Iterable[Writer], callbacks: Iterable[Callback], failures: Failures
    ) -> None:
        self._writers, self._callbacks = list(writers), list(callbacks)
        self._failures = failures
        self._rates = Rates()
        self._timings: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0])
        self._latest: list[tuple[int, Run]] = [(0, None)]
        for writer in self._writers:
            if isinstance(writer, type) or not all(hasattr(writer, m) for m in ("write", "close")):
                raise TypeError(
                    f"A writer is an object with write(record) and close(), such as "
                    f"writers.Console(), but got {writer!r:.80}."
                )
        if not all(map(callable, self._callbacks)):
            raise TypeError(f"Callbacks are functions of a record, but got {callbacks!r:.80}.")

    def add_timing(self, key: str, seconds: float) -> None:
        self._timings[key][0] += seconds
        self._timings[key][1] += 1

    def deliver(self, arrival: Arrival) -> None:
        timings = {key: total / count for key, (total, count) in self._timings.items()}
        self._timings.clear()
        self._latest = [(draft.step, draft.run) for draft in arrival.drafts if draft.is_newest]
        for draft in arrival.drafts:
            record = self._record(draft, arrival)
            if timings and draft.is_newest:
                with self._failures.caught("adding timings"):
                    record = _extended(record, timings)
            for callback in self._callbacks:
                with self._failures.caught(f"calling {callback!r} at step {record.step}"):
                    record = _extended(record, callback(record))
            if arrival.to_writers:
                self._write([record, *_against(record, draft, arrival.request.against)])

    def flush(self) -> None:
        self._tell_writers("flush")

    def close(self) -> None:
        if self._timings:  # no later record will carry them
            drafts = [Draft(HostResults(), step, run) for step, run in self._latest]
            self.deliver(Arrival.now(drafts, Request(), processes.is_first()))
        self._tell_writers("close")

    def _record(self, draft: Draft, arrival: Arrival) -> Record:
        prefix, results = arrival.request.prefix, draft.results
        values = results.values | self._rates.measure(draft, arrival.request, arrival.clock)
        return Record(
            draft.step,
            nest_sorted(_prefixed(prefix, values)),
            run=draft.run,
            time=arrival.time,
            kinds=_prefixed(prefix, results.kinds),
            edges=_prefixed(prefix, results.edges),
            labels=_prefixed(prefix, getattr(results, "labels", {})),
        )

    def _write(self, records: Sequence[Record]) -> None:
        for record in records:
            for writer in self._writers:
                activity = f"writing step {record.step} to {type(writer).__name__}"
                with self._failures.caught(activity):
                    writer.write(record)

    def _tell_writers(self, method: str) -> None:
        for writer in self._writers:
            if hasattr(writer, method):
                with self._failures.caught(f"calling {type(writer).__name__}.{method}"):
                    getattr(writer, method)()


def _prefixed(prefix: str, flat: dict[str, Any]) -> dict[str, Any]:
    """Skip counts stay at the top, where writers look for them."""

    def renamed(key: str) -> str:
        top, _, rest = key.partition("/")
        is_count = top in (keys.NONFINITE, keys.DROPPED)
        return keys.join(top, prefix, rest) if is_count else keys.join(prefix, key)

    return {renamed(key): value for key, value in flat.items()} if prefix else flat


def _extended(record: Record, more: Mapping[Any, Any] | None) -> Record:
    if more is None:
        return record
    added = frozen(more)
    new = [(key, on_host(value)) for key, value in added.values.items()]
    values = keys.unique([*record.flat().items(), *new])
    keys.check_no_parents(values)
    kinds, edges = record.kinds | added.kinds, record.edges | added.edges
    return dataclasses.replace(record, results=nest_sorted(values), kinds=kinds, edges=edges)


def _against(record: Record, draft: Draft, counters: Sequence[str]) -> list[Record]:
    """Copies of a record whose steps are other counters."""

    def moved(counter: str, flat: dict[str, Any]) -> dict[str, Any]:
        return {f"vs_{counter}/{key}": x for key, x in flat.items() if not key.startswith("_")}

    return [
        dataclasses.replace(
            record,
            step=draft.results.values[counter],
            results=keys.nest(moved(counter, record.flat())),
            kinds=moved(counter, record.kinds),
            edges=moved(counter, record.edges),
            labels=moved(counter, record.labels),
            origin_step=record.step,
        )
        for counter in counters
    ]
