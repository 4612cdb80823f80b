"""Routes each put to the keys that read it."""

import dataclasses
import threading
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmetrics.core import keys, layout
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import Transform, resolve
from jaxmetrics.core.results import HostResults
from jaxmetrics.core.values import Masked
from jaxmetrics.host.logged.values import refuse_tracer
from jaxmetrics.logs import meters
from jaxmetrics.logs.blocks import Blocked
from jaxmetrics.logs.declarations import Episodic, Rate, Smoothed
from jaxmetrics.logs.meters import Meter
from jaxmetrics.logs.returns import Returns
from jaxmetrics.stats.simple import Counter
from jaxmetrics.stats.window import Window
from jaxmetrics.stats.wrappers import check_transform

_DECLARATIONS = (Metric, Rate, Episodic, Smoothed)
_MOST_PLANS = 256


class _Reader(NamedTuple):
    """A meter, the names of the values that feed it, and what to apply to the first."""

    meter: Meter
    sources: tuple[str, ...]
    transform: Transform | None = None

    def capture(self, values: Mapping[str, Any]) -> Any:
        first = values[self.sources[0]]
        if self.transform is not None:
            refuse_tracer(self.meter.key, first)
            if isinstance(first, Masked):
                first = dataclasses.replace(first, value=self.transform(first.value))
            else:
                first = self.transform(first)
        if len(self.sources) == 1:
            return self.meter.capture(first)
        return self.meter.capture((first, *(values[name] for name in self.sources[1:])))


class Accumulator:
    """The metrics of one logger."""

    def __init__(self) -> None:
        self._readers: dict[str, _Reader] = {}
        self._plans: dict[tuple[str, ...], list[_Reader]] = {}
        self._lock = threading.RLock()

    def declare(self, declaration: Any) -> None:
        if not isinstance(declaration, Mapping):
            raise TypeError(
                f"Expected metrics by key, but got {declaration!r:.80}. Pass {{'loss': Mean()}}."
            )
        leaves = keys.walk(declaration, lambda node: isinstance(node, _DECLARATIONS))
        new = keys.unique((key, _reader(key, node, parent)) for key, node, parent in leaves)
        for key in new:
            keys.check_not_reserved(key)
            if key.partition("/")[0] == "step":
                raise ValueError(f"Key {key!r} would clash with the step of trace. Rename it.")
        with self._lock:
            keys.check_no_parents(self._readers | new)
            self._readers |= new
            self._plans.clear()

    def put(self, values: dict[str, Any]) -> None:
        for value in values.values():
            if type(value) not in (float, int, bool) and isinstance(value, Mapping):
                values = keys.flatten(values)
                break
        with self._lock:
            plan = self._plans.get(tuple(values))
            if plan is None:
                plan = self._plan(tuple(values))
            entries = [reader.capture(values) for reader in plan]
            for reader, entry in zip(plan, entries, strict=True):
                reader.meter.add(entry)

    def read(self, *, reset: bool = False) -> HostResults:
        results = HostResults()
        with self._lock:
            for reader in self._readers.values():
                if reader.meter.fed:
                    reader.meter.report(results)
            if reset:  # under the same lock, or another thread's puts could fall between
                self.reset()
        return results

    def reset(self) -> None:
        with self._lock:
            for reader in self._readers.values():
                reader.meter.reset()

    def _plan(self, names: tuple[str, ...]) -> list[_Reader]:
        if not self._readers:
            raise KeyError(f"No metric reads {list(names)}. Call add_metrics on this logger first.")
        plan = [each for each in self._readers.values() if set(names) & set(each.sources)]
        for meter, sources, _ in plan:
            if missing := set(sources) - set(names):
                raise KeyError(
                    f"Key {meter.key!r} reads {' and '.join(map(repr, sources))}, but "
                    f"{missing.pop()!r} was not given. Put them in the same call."
                )
        known = {source for each in self._readers.values() for source in each.sources}
        for name in names:
            if name not in known:
                hint = keys.suggestion(name, known)
                warnings.warn(f"No metric reads {name!r}, so it is ignored. {hint}", stacklevel=4)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[names] = plan
        return plan


def _reader(key: str, declared: Any, parent: str) -> _Reader:
    def named(*sources: keys.Key) -> tuple[str, ...]:
        return tuple(keys.join(parent, keys.as_key(source)) for source in sources)

    if isinstance(declared, Rate):
        return _Reader(meters.Timed(key, declared.lifetime), named(declared.source))
    if isinstance(declared, Smoothed):
        inner = _reader(key, declared.metric, parent)
        return inner._replace(meter=meters.Smoothing(inner.meter, declared.coeff))
    if isinstance(declared, Episodic):
        over = declared.over
        if not isinstance(over, Metric) or not _takes_plain_floats(over):
            raise TypeError(
                f"Key {key!r} got over={over!r}. Pass a metric of plain floats, such as Mean() "
                "or Window(100)."
            )
        check_transform(declared, declared.transform)  # type: ignore[arg-type]
        sources = named(declared.reward, declared.done)
        return _Reader(Returns(_meter(key, over)), sources, declared.transform)
    if not isinstance(declared, Metric):
        remedy = "Call the class" if isinstance(declared, type) else "Declare one such as Mean()"
        raise TypeError(f"Key {key!r} needs a metric, but got {declared!r:.80}. {remedy}.")
    entry = layout.entry_for(key, declared, parent)
    return _Reader(_meter(key, declared), entry.sources, entry.transform)


def _takes_plain_floats(metric: Metric) -> bool:
    protocol = resolve(metric)
    if metric.shape or protocol.sources:
        return False
    try:
        protocol.prepare(np.zeros(1, np.float32))
    except TypeError:
        return False
    return True


def _meter(key: str, declared: Metric) -> Meter:
    metric = resolve(declared).canonical()
    settings = meters.host_settings(metric)
    if settings is None:
        return Blocked(key, metric)
    if isinstance(metric, Window) and metric.reduce is None:
        return meters.Values(key, settings)
    return (meters.Counted if isinstance(metric, Counter) else meters.Tracked)(key, settings)
