"""`MetricsLogger`, a mutable logger for plain Python code with the interface of RLlib's."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

from jaxmetrics.core import keys
from jaxmetrics.core.keys import Key
from jaxmetrics.core.metric import with_settings
from jaxmetrics.engine.metrics import Metrics, formulas_of
from jaxmetrics.host.processes import readable
from jaxmetrics.host.results import require_concrete
from jaxmetrics.loggers import device
from jaxmetrics.loggers import state as stored
from jaxmetrics.loggers.accumulator import Accumulator, RateAccumulator, Stopwatch
from jaxmetrics.loggers.exports import Share
from jaxmetrics.loggers.formulas import Function, formula_for
from jaxmetrics.loggers.merging import MergingStore
from jaxmetrics.loggers.metrics import Options, Throughput, canonical, metric_for, parse
from jaxmetrics.loggers.results import Results, shares_of, taken_apart
from jaxmetrics.results.kinds import values_of, with_no_data_marked
from jaxmetrics.stats.ratio import Ratio


class _Default:
    """A default that can be told from any argument."""

    def __init__(self, shown: str) -> None:
        self._shown = shown

    def __repr__(self) -> str:
        return self._shown


_REQUIRED: Any = _Default("<required>")
_MEAN: Any = _Default("'mean'")
_DEFAULTS = {
    "reduce": _MEAN,
    "window": None,
    "ema_coeff": None,
    "clear_on_reduce": None,
    "with_throughput": False,
    "percentiles": None,
}
_NO_OPTIONS = tuple(_DEFAULTS.values())

# The options of a `log_value` that were checked, and where its values go.
_Call: Any = dataclasses.make_dataclass("_Call", ["accumulator", *_DEFAULTS], slots=True)
_NO_CALL = _Call(None, *[_REQUIRED] * len(_DEFAULTS))


class MetricsLogger:
    """Collects values on the host under nested keys, and merges those of many workers.

    Values are buffered and reduced in float64. It is safe to log from several threads.

    >>> logger = jm.MetricsLogger()
    >>> for reward in (1.0, 2.0, 6.0):
    ...     logger.log_value("env/reward", reward, window=2)
    ...     logger.log_value("env/steps", 1, reduce="sum")
    >>> logger.reduce()
    {'env': {'reward': 4.0, 'steps': 3}}
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._store = MergingStore(self._lock)
        self._calls: dict[Key, Any] = {}  # by their keys as `log_value` got them

    def log_value(
        self,
        key: Key,
        value: Any,
        *,
        reduce: str | None = _MEAN,
        window: int | float | None = None,
        ema_coeff: float | None = None,
        clear_on_reduce: bool | None = None,
        with_throughput: bool = False,
        percentiles: Sequence[float] | bool | None = None,
    ) -> None:
        """Logs a number, an array of observations, or an item. It does not wait for a device.

        The first call fixes a key's options. Later ones may leave them out, but not change them.

        Args:
            key: `"a/b"` or `("a", "b")`.
            value: Non-finite numbers are skipped, and counted under `"_nonfinite"`. It may be
                `Masked`, and for a mean, a sum or an EMA without a window `Weighted`.
            reduce: `"mean"` (the default; an EMA unless it has a window), `"ema"`, `"sum"`,
                `"lifetime_sum"`, `"min"`, `"max"` or `"percentiles"`. None and `"item_series"`
                keep the items themselves, and `"item"` the newest.
            window: Reduce only this many of the newest values; `float("inf")` for all.
            ema_coeff: The weight of the newest value in an EMA, by default 0.01.
            clear_on_reduce: Start afresh after each `reduce()`. By default only for `"item"`,
                `"item_series"` and `"percentiles"`; always for items kept without a window.
            with_throughput: For a sum, also give its growth per second as `<key>_throughput`.
            percentiles: From 0 to 100, or True for 0, 50, 75, 90, 95, 99 and 100.
        """
        try:
            last = self._calls[key]
        except (KeyError, TypeError):
            last = _NO_CALL
        # This path must be quick. Nearly every call passes the same objects as the last one did.
        if not (
            reduce is last.reduce
            and (window is last.window or window == last.window)
            and ema_coeff is last.ema_coeff
            and clear_on_reduce is last.clear_on_reduce
            and with_throughput is last.with_throughput
            and percentiles is last.percentiles
        ):
            spelling = reduce, window, ema_coeff, clear_on_reduce, with_throughput, percentiles
            if last is _NO_CALL or not _is_checked(spelling, last.accumulator):
                name = keys.as_key(key)
                with self._lock:
                    self._log({name: value}, _given(spelling))
                    accumulator = self._store.accumulators[name]
                    accumulator.spelling = spelling
                    self._calls[key] = _Call(accumulator, *spelling)
                return
            last.__init__(last.accumulator, *spelling)
        accumulator = last.accumulator
        if type(value) is float or type(value) is int:
            buffer = accumulator.buffer
            buffer.append(value)
            if len(buffer) >= accumulator.limit:
                accumulator.make_room()
        else:
            accumulator.append(accumulator.capture(value))

    def log_dict(
        self, values: Mapping[Any, Any], *, key: Key | None = None, **options: Unpack[Options]
    ) -> None:
        """`log_value` for each leaf of a nested dict, under `key`.

        If one value is refused, none is logged.

        What a `reduce()` returned, or a branch of it, is merged with the settings that it carries.
        """
        if not isinstance(values, Mapping):
            raise TypeError(f"log_dict expects a dict, but got {values!r:.80}. Use log_value.")
        shares, plain = taken_apart(values, _prefix(key))
        with self._lock:
            self._log(plain, options, shares)

    @contextlib.contextmanager
    def log_time(
        self,
        key: Key,
        *,
        key_for_unit_count: Key | None = None,
        key_for_throughput: Key | None = None,
        **options: Unpack[Options],
    ) -> Iterator[None]:
        """Logs the seconds of a `with` block. End JAX work in it with `block_until_ready`.

        Args:
            key: As in `log_value`, like the options.
            key_for_unit_count: The key of a sum. Each result then holds what that sum gained
                since the last `reduce()`, over the seconds spent in these blocks.
            key_for_throughput: Where that goes, by default `<key>_throughput_per_s`.
        """
        name, rate = keys.as_key(key), {}
        if key_for_unit_count is not None:
            units = keys.as_key(key_for_unit_count)
            rate_key = keys.as_key(key_for_throughput or f"{name}_throughput_per_s")
            rate = {rate_key: metric_for("ratio", clear=True)}
            counted = self._store.accumulators.get(units)
            if counted and not counted.is_total:
                raise ValueError(
                    f"key_for_unit_count needs a sum with no window, but {units!r} is "
                    f"{counted.metric!r}. Count the units under a key with reduce='sum'."
                )
        elif key_for_throughput is not None:
            raise ValueError(f"Key {name!r} got key_for_throughput. Pass key_for_unit_count too.")
        with self._lock:
            self._store.declare({name: self._accumulator(name, options).metric} | rate)
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            self.log_value(key, seconds, **options)
            if rate:
                with self._lock:
                    self._store.declare(rate)
                    stopwatch = self._store.stopwatches.setdefault(rate_key, Stopwatch(units))
                    stopwatch.seconds += seconds

    def log_metrics(
        self, metrics: Metrics, *, key: Key | None = None, axes: Sequence[str] = ()
    ) -> Metrics:
        """Takes in a device state without waiting for it, and returns it reset.

        Interval keys add up over the calls until `reduce()`. A lifetime key already covers all its
        values, so it replaces what the logger had. `Derived` keys are computed from the merged
        results at each `reduce()` and `peek()`.

        Args:
            metrics: The state. Go on with the one that is returned, or values will count twice.
            key: Where to nest the keys.
            axes: `"device"` for each leading axis of a split state, which is then combined.
        """
        require_concrete(metrics)
        axes, combined = (axes,) if isinstance(axes, str) else tuple(axes), metrics
        if axes == ("device",) * len(metrics.batch_shape):
            for _ in axes:
                combined = combined.combine()
        elif axes or math.prod(metrics.batch_shape) > 1:
            raise ValueError(
                f"log_metrics got axes={axes} and a state with leading axes {metrics.batch_shape}. "
                "Pass 'device' for each axis that split() added. Log seeds one at a time, each "
                "under a key of its own."
            )
        prefix, taken = _prefix(key), device.take(readable(combined))
        declared = device.device_states(metrics)
        declared |= {name: formula_for(name, each) for name, each in formulas_of(metrics)}
        with self._lock:
            self._store.declare({keys.join(prefix, name): each for name, each in declared.items()})
            for name, each in formulas_of(metrics):
                self._store.accumulators[keys.join(prefix, name)].absorb(Function(each.function), 0)
            self._store.add_device_state(prefix, taken)
        return metrics.reset()

    def merge_and_log_n_dicts(
        self, results: Iterable[Mapping[str, Any]], *, key: Key | None = None
    ) -> None:
        """Takes in what workers' `reduce()` returned, or branches of it. Each value counts once.

        An EMA becomes the average of the workers that were merged since the last `reduce()`. A
        lifetime key from `log_metrics` becomes the merge of every worker's newest.
        """
        shares = shares_of(results, _prefix(key))
        with self._lock:
            self._store.merge(shares, {})

    log_n_dicts = aggregate = merge_and_log_n_dicts

    def set_value(self, key: Key, value: Any, **options: Unpack[Options]) -> None:
        """Makes a key read as if `value` were the only one logged.

        For a lifetime sum this sets a starting point. That amount is not passed on when this logger
        is merged into another, and does not count toward a throughput.
        """
        name = keys.as_key(key)
        with self._lock:
            accumulator = self._accumulator(name, options)
            captured = accumulator.capture(value)
            self._store.add({name: accumulator})
            self._store.replace(accumulator, captured)

    def peek(
        self, key: Key | None = None, *, default: Any = _REQUIRED, throughput: bool = False
    ) -> Any:
        """A key's result, a dict of those under it, or all of them. Nothing is cleared.

        With `throughput`, the growth per second of a key that was logged `with_throughput`.
        """
        name = _prefix(key)
        with self._lock:
            near = self._store.near(name)
            self._store.settle(near)
            flat = with_no_data_marked(values_of(self._store.read(near)))
            accumulator = self._store.accumulators.get(name)
            if throughput and isinstance(accumulator, RateAccumulator):
                return accumulator.rate()
        found: Any = keys.nest(flat)
        for part in name.split("/") if name else ():
            found = found.get(part, _REQUIRED) if isinstance(found, dict) else _REQUIRED
        if found is _REQUIRED:
            if default is _REQUIRED:
                hint = keys.suggestion(name, {*flat, *self._store.accumulators})
                raise KeyError(f"Unknown key {name!r}. {hint}")
            return default
        if throughput:
            raise ValueError(f"Key {name!r} has no throughput. Log a sum with_throughput=True.")
        return found

    def reduce(self) -> Results:
        """Ends an interval, and returns all results as a nested dict to pickle, merge or write."""
        with self._lock:
            return self._store.reduce()

    def delete(self, *key: Key, key_error: bool = True) -> None:
        """Forgets the values and settings of a key, or of all keys under it.

        An unknown key raises `KeyError`, unless `key_error` is false.
        """
        name = keys.as_key(key)
        with self._lock:
            doomed = self._store.under(name)
            if key_error and not doomed:
                raise KeyError(
                    f"Unknown key {name!r}. {keys.suggestion(name, self._store.accumulators)}"
                )
            self._calls = {}
            self._store.delete(doomed)

    def reset(self) -> None:
        """Forgets every key."""
        with self._lock:
            self._calls, self._store = {}, MergingStore(self._lock)

    def get_state(self) -> dict[str, Any]:
        """Everything that `set_state` needs, as plain data.

        It can be stored as JSON, unless you logged items or used settings that JSON cannot hold.

        >>> logger, restored = jm.MetricsLogger(), jm.MetricsLogger()
        >>> logger.log_value("steps", 64, reduce="sum")
        >>> restored.set_state(logger.get_state())
        >>> restored.peek("steps")
        64
        """
        with self._lock:
            return stored.encode(self._store, as_json=True)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replaces all keys with those of a state. Throughputs start anew."""
        with self._lock:
            self._calls, self._store = {}, stored.decode(state, self._lock)

    def __contains__(self, key: Key) -> bool:
        name = keys.as_key(key)
        with self._lock:
            return name in self._store or self.peek(name, default=self) is not self

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            return type(self), (), stored.encode(self._store, as_json=False)

    __setstate__ = set_state

    def __repr__(self) -> str:
        return f"MetricsLogger(keys={list(self._store.accumulators)})"

    def _log(self, values: dict[str, Any], options: Options, shares: Sequence[Share] = ()) -> None:
        targets, captured = {}, {}
        for name, value in values.items():
            targets[name] = self._accumulator(name, options)
            captured[name] = targets[name].capture(value)
        if shares:
            self._store.merge(shares, targets)
        elif not targets.keys() <= self._store.accumulators.keys():
            self._store.add(targets)
        for name, each in captured.items():
            targets[name].append(each)

    def _accumulator(self, name: str, options: Options) -> Accumulator:
        """The key's accumulator, or else a new one. Raises if the options differ from its own."""
        found = self._store.accumulators.get(name)
        if found is None:
            return self._store.accumulator_for(name, parse(name, options))
        metric = found.metric
        if isinstance(metric, Ratio):
            raise ValueError(f"Key {name!r} is the throughput of log_time. Use another key.")
        spelling = tuple((_DEFAULTS | options).values())
        if _is_checked(spelling, found):
            return found
        asked = parse(name, options)
        if options.get("clear_on_reduce") is None and options.get("reduce") != "lifetime_sum":
            asked = with_settings(asked, lifetime=metric.lifetime)
        gains_throughput = isinstance(asked, Throughput) and not isinstance(metric, Throughput)
        if gains_throughput or canonical(asked) != canonical(metric):
            raise ValueError(
                f"Key {name!r} is {metric!r} since its first call, but these options ask for "
                f"{asked!r}. Leave them out, use another key, or delete this one first."
            )
        found.spelling = spelling
        return found


def _given(spelling: tuple[Any, ...]) -> Any:
    pairs = zip(_DEFAULTS.items(), spelling, strict=True)
    return {name: value for (name, default), value in pairs if value is not default}


def _is_checked(spelling: tuple[Any, ...], accumulator: Accumulator) -> bool:
    try:
        return spelling in (_NO_OPTIONS, accumulator.spelling)
    except ValueError:  # percentiles may be an array
        return False


def _prefix(key: Key | None) -> str:
    return "" if key is None or key == () else keys.as_key(key)
