"""Makes a record of each run's results at each step."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.exact import Array
from jaxmetrics.core.record import Record, run_id
from jaxmetrics.core.results import HostResults, nest_sorted
from jaxmetrics.host.results import to_results
from jaxmetrics.reporting.lanes import Lane
from jaxmetrics.reporting.rates import RateMeter
from jaxmetrics.reporting.request import OWN_STEP, Request


class RecordMaker:
    """Adds what a state does not know: its prefix, run, config, time and rates."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._rates = RateMeter()

    def along_axes(
        self,
        readings: Any,
        shape: tuple[int, ...],
        request: Request,
        steps: Mapping[str, Array],
        lanes: Sequence[Lane],
    ) -> list[Record]:
        """A record for each seed and time of fetched readings, whose leading axes have `shape`."""
        ready, steps = now(), {name: np.broadcast_to(x, shape) for name, x in steps.items()}
        is_seed = [name == "seed" for name in request.axes if name != "device"]
        records = []
        for index in np.ndindex(shape):
            lane, is_newest = 0, True
            for at, size, seed in zip(index, shape, is_seed, strict=True):
                lane = lane * size + at if seed else lane
                is_newest &= seed or at == size - 1
            results, own = results_at(readings, index), {n: x[index] for n, x in steps.items()}
            records.append(self.record(results, own, lanes[lane], request, ready, is_newest))
        return records

    def record(
        self,
        results: HostResults,
        steps: Mapping[str, Any],
        lane: Lane,
        request: Request,
        ready: tuple[float, float],
        is_newest: bool = True,
    ) -> Record:
        """The record of results that were there at the time `ready`, as `now` gives it."""
        prefix, chosen = request.prefix, _chosen_kinds(results.values, request)
        rates = self._rates.measure(results.values, run_id(*lane), request, ready[0], is_newest)
        others = {name: int(x) for name, x in steps.items() if name != OWN_STEP}
        return Record(
            step_of(results, request, steps),
            nest_sorted(_prefixed(prefix, results.values | rates | others)),
            run=lane[0],
            time=ready[1],
            kinds=_prefixed(prefix, results.kinds | chosen),
            edges=_prefixed(prefix, {k: x for k, x in results.edges.items() if k not in chosen}),
            labels=_prefixed(prefix, results.labels),
            config=self._config,
            run_config=lane[1],
        )


def now() -> tuple[float, float]:
    """The clock that rates use, and the time that records show."""
    return time.perf_counter(), time.time()


def results_at(readings: Any, index: Any) -> HostResults:
    """The results at one index of fetched readings."""
    return to_results(readings if index == () else jax.tree.map(lambda x: x[index], readings))


def step_of(results: HostResults, request: Request, steps: Mapping[str, Any]) -> int:
    return int(results.values[request.step_key] if request.step_key else steps[OWN_STEP])


def _chosen_kinds(values: dict[str, Any], request: Request) -> dict[str, Any]:
    """The user's choices, for each array at or under the keys that they name."""
    return {
        key: kind
        for parent, kind in sorted(request.kinds.items())
        for key, value in values.items()
        if f"{key}/".startswith(f"{parent}/") and np.ndim(value)
    }


def _prefixed(prefix: str, flat: dict[str, Any]) -> dict[str, Any]:
    """Skip counts stay at the top, where writers look for them."""

    def renamed(key: str) -> str:
        top, _, rest = key.partition("/")
        is_count = top in (keys.NONFINITE, keys.DROPPED)
        return keys.join(top, prefix, rest) if is_count else keys.join(prefix, key)

    return {renamed(key): value for key, value in flat.items()} if prefix else flat
