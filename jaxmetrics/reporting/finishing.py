"""The last additions to records: timings, the results of callbacks, and copies for `against=`."""

import collections
import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jaxmetrics.core import keys
from jaxmetrics.core.exact import Tree
from jaxmetrics.reporting import host_values
from jaxmetrics.reporting.delivery.failures import Failures
from jaxmetrics.reporting.request import Request
from jaxmetrics.results.kinds import in_order
from jaxmetrics.results.record import Record, fields_of, flat_of, run_id

Callback = Callable[[Record], Mapping[Any, Any] | None]


class Finisher:
    """Its methods run on one background thread. An error in a callback stops nothing else."""

    def __init__(
        self, callbacks: Iterable[Callback], config: dict[str, Any], failures: Failures
    ) -> None:
        if not isinstance(callbacks, Iterable):
            raise TypeError("Reporter takes lists, as in Reporter([writer], callbacks=[function]).")
        self._callbacks, self._config, self._failures = list(callbacks), config, failures
        if not all(map(callable, self._callbacks)):
            raise TypeError(
                f"Callbacks are functions of a record, but got {self._callbacks!r:.80}."
            )
        self._timings: dict[str, list[float]] = collections.defaultdict(list)
        self._latest: list[Record] = []

    def add_timing(self, key: str, seconds: float) -> None:
        self._timings[key].append(seconds)

    def finished(self, records: list[Record], request: Request) -> list[Record]:
        """The records of one report, as the writers get them."""
        self._latest = records
        if self._timings:
            records = self._with_timings(records)
        finished = []
        for record in records:
            for callback in self._callbacks:
                with self._failures.caught(f"calling {_name(callback)}", record.step):
                    record = _extended(record, callback(record))
            finished += [record, *(_against(record, request.prefix, x) for x in request.against)]
        return finished

    def last_records(self) -> list[Record]:
        """Records for the timings that no later report will carry, at each run's last step."""
        if not self._timings:
            return []
        newest = _newest(self._latest or [Record(0, {}, config=self._config)])
        empty = [dataclasses.replace(each, time=time.time(), **fields_of({})) for each in newest]
        return self.finished(empty, Request())

    def _with_timings(self, records: list[Record]) -> list[Record]:
        means = {key: sum(seconds) / len(seconds) for key, seconds in self._timings.items()}
        self._timings.clear()
        newest = set(map(id, _newest(records)))
        with self._failures.caught("adding timings"):
            records = [_extended(each, means) if id(each) in newest else each for each in records]
        return records


def _name(callback: Callback) -> str:
    return getattr(callback, "__name__", type(callback).__name__)


def _newest(records: list[Record]) -> list[Record]:
    """The last record of each run."""
    return list({run_id(record.run, record.run_config): record for record in records}.values())


def _extended(record: Record, more: Mapping[Any, Any] | None) -> Record:
    if more is None:
        return record
    added = host_values.on_host(host_values.copied(more))
    flat = keys.unique([*flat_of(record.flat(), record).items(), *added.items()])
    keys.check_no_parents(flat)
    return dataclasses.replace(record, **fields_of(in_order(flat)))


def _against(record: Record, prefix: str, counter: str) -> Record:
    """A copy of a record whose step is another counter."""
    flat = flat_of(record.flat(), record)
    moved = {f"vs_{counter}/{key}": each for key, each in flat.items() if not key.startswith("_")}
    step = flat[keys.join(prefix, counter)]
    return dataclasses.replace(record, step=step, origin_step=record.step, **fields_of(moved))


class Timer:
    """What `Reporter.time` gives its block.

    Attributes:
        seconds: How long the block took, once it has ended.
    """

    def __init__(self) -> None:
        self.seconds = float("nan")
        self._start = time.perf_counter()

    def wait(self, value: Tree) -> Tree:
        """Returns a pytree once its arrays are ready, so that the block includes their work."""
        return jax.block_until_ready(value)

    def _stop(self) -> None:
        self.seconds = time.perf_counter() - self._start
