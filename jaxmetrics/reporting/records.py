"""Makes a record of each run's results at each step, with the rates at which totals grow."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.exact import Array
from jaxmetrics.host.results import to_results
from jaxmetrics.reporting.request import OWN_STEP, RATE_SUFFIX, Request
from jaxmetrics.reporting.seeds import Collisions, Identity
from jaxmetrics.results.kinds import Flat, in_order, value_of, values_of, with_kind
from jaxmetrics.results.record import Record, RunId, fields_of


class Moment(NamedTuple):
    """When results were ready: on the clock that rates use, and in the time that records show."""

    clock: float
    time: float

    @classmethod
    def now(cls) -> "Moment":
        return cls(time.perf_counter(), time.time())


class RecordMaker:
    """Adds what a state does not know: its prefix, run, config, time and rates."""

    def __init__(self, config: dict[str, Any], collisions: Collisions) -> None:
        self.collisions = collisions
        self._config = config
        self._rates = RateMeter()

    def along_axes(
        self,
        readings: Any,
        shape: tuple[int, ...],
        request: Request,
        steps: Mapping[str, Array],
        runs: Sequence[Identity],
    ) -> list[Record]:
        """A record for each seed and time of fetched readings, whose leading axes have `shape`."""
        ready, steps = Moment.now(), {name: np.broadcast_to(x, shape) for name, x in steps.items()}
        is_seed = [name == "seed" for name in request.axes if name != "device"]
        records, results_at = [], results_by_index(readings)
        told_apart: dict[int, Identity] = {}
        for index in np.ndindex(shape):
            number, is_newest = 0, True
            for at, size, seed in zip(index, shape, is_seed, strict=True):
                number = number * size + at if seed else number
                is_newest &= seed or at == size - 1
            results, own = results_at(index), {n: x[index] for n, x in steps.items()}
            if runs[number].is_numbered and number not in told_apart:
                step = step_of(results, request, own)
                told_apart[number] = self.collisions.in_call(request.curves, runs[number], step)
            run = told_apart.get(number, runs[number])
            records.append(self.record(results, own, run, request, ready, is_newest))
        return records

    def record(
        self,
        results: Flat,
        steps: Mapping[str, Any],
        run: Identity,
        request: Request,
        ready: Moment,
        is_newest: bool = True,
    ) -> Record:
        """The record of results that were there at the moment `ready`."""
        rates = self._rates.measure(results, run.id, request, ready.clock, is_newest)
        others = {name: int(x) for name, x in steps.items() if name != OWN_STEP}
        flat = results | _with_chosen_kinds(results, request) | rates | others
        return Record(
            step_of(results, request, steps),
            **fields_of(in_order(_prefixed(request.prefix, flat))),
            run=run.run,
            time=ready.time,
            config=self._config,
            run_config=run.config,
        )


def results_by_index(readings: Any) -> Callable[[Any], Flat]:
    """A function that gives the results at one index of fetched readings, such as a seed's."""
    arrays, structure = jax.tree.flatten(readings)
    return lambda index: to_results(
        readings if index == () else jax.tree.unflatten(structure, [x[index] for x in arrays])
    )


def step_of(results: Flat, request: Request, steps: Mapping[str, Any]) -> int:
    return int(results[request.step_key] if request.step_key else steps[OWN_STEP])


def _with_chosen_kinds(results: Flat, request: Request) -> Flat:
    """The arrays at or under the keys that `kinds=` names, with those kinds."""
    return {
        key: with_kind(key, result, kind)
        for parent, kind in sorted(request.kinds.items())
        for key, result in results.items()
        if keys.is_under(key, parent) and np.ndim(value_of(result))
    }


def _prefixed(prefix: str, flat: Flat) -> Flat:
    """Puts the prefix before every key. Reserved names stay at the top, where writers look."""
    if not prefix:
        return flat
    prefixed = {}
    for key, result in flat.items():
        top, _, rest = key.partition("/")
        if top in (keys.NONFINITE, keys.DROPPED):
            prefixed[keys.join(top, prefix, rest)] = result
        elif top == keys.FIRST_NONFINITE:
            is_key = rest == "key" and isinstance(value_of(result), str)
            prefixed[key] = keys.join(prefix, value_of(result)) if is_key else result
        else:
            prefixed[keys.join(prefix, key)] = result
    return prefixed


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
