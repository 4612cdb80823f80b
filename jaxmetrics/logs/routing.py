"""Routes each put to the keys that read it."""

import contextlib
import functools
import operator
import threading
import time
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxmetrics.core import keys
from jaxmetrics.core.exact import as_floats, is_half
from jaxmetrics.core.protocol import Transform
from jaxmetrics.engine import layout
from jaxmetrics.engine.routing import require_sources
from jaxmetrics.engine.values import Masked, Weighted, as_numbers
from jaxmetrics.loggers.accumulator import Accumulator
from jaxmetrics.loggers.formulas import Function, formula_for, overlaps
from jaxmetrics.loggers.store import Store
from jaxmetrics.loggers.values import refuse_tracer, with_value
from jaxmetrics.logs.declarations import accumulator_for
from jaxmetrics.results.kinds import Flat

_MOST_PLANS = 256


class _Reader(NamedTuple):
    """An accumulator, the names of the values that it reads, and what to apply to each."""

    accumulator: Accumulator
    sources: tuple[str, ...]
    transforms: tuple[Transform | None, ...] = ()

    def capture(self, values: Mapping[str, Any]) -> Any:
        accumulator, sources, transforms = self
        if len(sources) == 1 and not transforms:
            return accumulator.capture(values[sources[0]])
        given = [values[name] for name in sources]
        for at, transform in enumerate(transforms):
            if transform is not None:
                given[at] = _transformed(accumulator.key, given[at], transform)
        return accumulator.capture(*given)


class Router:
    """The metrics of one logger."""

    def __init__(self) -> None:
        self._store = Store(threading.RLock())
        self._readers: dict[str, _Reader] = {}
        self._readers_of = functools.lru_cache(_MOST_PLANS)(self._plan)

    def declare(self, declaration: Any, transforms: Mapping[str, Any]) -> None:
        """`transforms` has a function or None for each source of some keys."""
        if not isinstance(declaration, Mapping):
            raise TypeError(
                f"Expected metrics by key, but got {declaration!r:.80}. Pass {{'loss': Mean()}}."
            )
        lock, (entries, formulas) = self._store.lock, layout.parse(declaration)
        new = {}
        for entry in entries:
            functions = transforms.get(entry.key, (entry.transform,))
            accumulator = accumulator_for(entry.key, entry.metric, lock)
            new[entry.key] = _Reader(
                accumulator, entry.sources, functions if any(functions) else ()
            )
        for key, derived in formulas:
            new[key] = _Reader(Accumulator(key, formula_for(key, derived), lock), ())
            new[key].accumulator.absorb(Function(derived.function), 0)
        for key in new:
            if key.partition("/")[0] == "step":
                raise ValueError(f"Key {key!r} would clash with the step of trace. Rename it.")
        with lock:
            known = self._readers | new
            for key, name in ((key, name) for key, each in formulas for name in each.keys):
                if not overlaps(name, known):
                    hint = keys.suggestion(name, known)
                    raise KeyError(f"Key {key!r} is derived from the unknown key {name!r}. {hint}")
            self._store.add({key: reader.accumulator for key, reader in new.items()})
            self._readers = known
            self._readers_of.cache_clear()

    def put(self, values: dict[str, Any]) -> None:
        for value in values.values():
            if type(value) not in (float, int, bool):
                values = keys.flatten(_unwrapped(values))
                break
        with self._store.lock:
            plan = self._readers_of(tuple(values))
            captured = [reader.capture(values) for reader in plan]  # so a refusal changes nothing
            for reader, each in zip(plan, captured, strict=True):
                reader.accumulator.append(each)

    def read(self, *, reset: bool = False) -> Flat:
        with self._store.lock:
            updated = [each for each in self._store.accumulators.values() if each.is_updated]
            for each in updated:
                each.fold()
            results = self._store.read(updated)
            if reset:  # under the same lock, or another thread's puts could fall between
                self.reset()
        return results

    def reset(self) -> None:
        with self._store.lock:
            for each in self._store.accumulators.values():
                each.fold()
            self._store.clear(time.perf_counter())

    def _plan(self, names: tuple[str, ...]) -> list[_Reader]:
        if not self._readers:
            raise KeyError(f"No metric reads {list(names)}. Call add_metrics on this logger first.")
        plan = [each for each in self._readers.values() if set(names) & set(each.sources)]
        for accumulator, sources, _ in plan:
            require_sources(accumulator.key, sources, names)
        known = {source for each in self._readers.values() for source in each.sources}
        for name in names:
            if name not in known:
                hint = keys.suggestion(name, known)
                warnings.warn(f"No metric reads {name!r}, so it is ignored. {hint}", stacklevel=4)
        return plan


def _transformed(key: str, wrapped: Any, transform: Transform) -> Any:
    """As in `Metrics`, the transform gets an array, and none that would round in half precision."""

    def applied(value: Any) -> Any:
        if type(value) in (list, tuple):
            with contextlib.suppress(TypeError, ValueError):  # it may be an item of any kind
                value = as_numbers(key, value)
        if hasattr(refuse_tracer(key, value), "dtype") and is_half(value):
            value = as_floats(value)
        return transform(value)

    return with_value(wrapped, applied)


def _unwrapped(node: Any) -> Any:
    """Nested dicts, with any `Masked` or `Weighted` around a dict moved on to its values."""
    inner = node
    while isinstance(inner, Masked | Weighted):
        inner = inner.value
    if not isinstance(inner, Mapping):
        return node
    return {name: _unwrapped(with_value(node, operator.itemgetter(name))) for name in inner}
