"""`MetricsLogger`, a mutable logger for plain Python code with the interface of RLlib's."""

import contextlib
import dataclasses
import math
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

from jaxmetrics.core import keys
from jaxmetrics.core.keys import Key
from jaxmetrics.core.metrics import Metrics, entries_of
from jaxmetrics.host.logged import device
from jaxmetrics.host.logged import state as stored
from jaxmetrics.host.logged.book import Book
from jaxmetrics.host.logged.handover import Share
from jaxmetrics.host.logged.results import Results, shares_of, taken_apart
from jaxmetrics.host.logged.settings import Options, Settings, parse
from jaxmetrics.host.logged.track import Track, reducer_for
from jaxmetrics.host.results import require_concrete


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
        self._book = Book(self._lock)
        self._spelt: dict[Key, Track] = {}  # tracks of host values, by their keys as given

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

        The first call fixes a key's options; later ones may leave them out.

        Args:
            key: `"a/b"` or `("a", "b")`.
            value: Non-finite numbers are skipped, and counted under `"_nonfinite"`.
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
        spelling = reduce, window, ema_coeff, clear_on_reduce, with_throughput, percentiles
        try:
            track = self._spelt[key]
            checked = spelling == track.spelling or spelling == _NO_OPTIONS
        except (KeyError, TypeError, ValueError):
            checked = False
        if not checked:
            name, options = keys.as_key(key), _given(dict(zip(_DEFAULTS, spelling, strict=True)))
            with self._lock:
                self._log({name: value}, options)
                track = self._spelt[key] = self._book.tracks[name]
                track.spelling = spelling
        elif type(value) is float or type(value) is int:
            buffer = track.buffer
            buffer.append(value)
            if len(buffer) >= track.limit:
                track.make_room()
        else:
            track.append(track.reducer.capture(track.key, value))

    def log_dict(
        self, values: Mapping[Any, Any], *, key: Key | None = None, **options: Unpack[Options]
    ) -> None:
        """`log_value` for each leaf of a nested dict, under `key`. If one is refused, all are.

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
            rate = {rate_key: Settings("ratio", clear=True)}
            if (counted := self._book.tracks.get(units)) and not counted.settings.is_total:
                raise ValueError(
                    f"key_for_unit_count needs a sum with no window, but {units!r} is "
                    f"{counted.settings}. Count the units under a key with reduce='sum'."
                )
        elif key_for_throughput is not None:
            raise ValueError(f"Key {name!r} got key_for_throughput. Pass key_for_unit_count too.")
        with self._lock:
            self._book.declare({name: self._settings(name, options)} | rate)
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            self.log_value(key, seconds, **options)
            if rate:
                with self._lock:
                    self._book.declare(rate)
                    self._book.rates.add_block(rate_key, units, seconds)

    def log_metrics(
        self, metrics: Metrics, *, key: Key | None = None, axes: Sequence[str] = ()
    ) -> Metrics:
        """Takes in a device state without waiting for it, and returns it reset.

        Interval keys add up over the calls until `reduce()`. Lifetime keys replace.

        Args:
            metrics: Go on with the returned state, or interval keys count twice.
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
        prefix, taken = _prefix(key), device.take(combined)
        settings = {
            keys.join(prefix, name): device.settings_of(entry.recipe)
            for name, entry in entries_of(metrics).items()
        }
        with self._lock:
            self._book.declare(settings)
            self._book.add_device_state(prefix, taken)
        return metrics.reset()

    def merge_and_log_n_dicts(
        self, results: Iterable[Mapping[str, Any]], *, key: Key | None = None
    ) -> None:
        """Takes in what workers' `reduce()` returned, or branches of it. Each value counts once.

        EMAs and lifetime device keys become the merge of these workers', so pass all workers in
        one call. A result that was merged before may be passed again.
        """
        shares = shares_of(results, _prefix(key))
        with self._lock:
            self._book.merge(shares, {})

    log_n_dicts = aggregate = merge_and_log_n_dicts

    def set_value(self, key: Key, value: Any, **options: Unpack[Options]) -> None:
        """Makes a key read as if `value` were the only one logged.

        For a lifetime sum this sets a starting point, which no parent and no throughput counts.
        """
        name = keys.as_key(key)
        with self._lock:
            settings = self._settings(name, options)
            entry = reducer_for(settings).capture(name, value)
            self._book.declare({name: settings})
            self._book.replace(name, entry)

    def peek(
        self, key: Key | None = None, *, default: Any = _REQUIRED, throughput: bool = False
    ) -> Any:
        """A key's result, a dict of those under it, or all of them. Nothing is cleared.

        With `throughput`, the growth per second of a key that was logged `with_throughput`.
        """
        name = _prefix(key)
        with self._lock:
            flat, track = self._book.read(name).values, self._book.tracks.get(name)
            if throughput and track and track.settings.throughput:
                return self._book.rates.of(track)
        found: Any = keys.nest(flat)
        for part in name.split("/") if name else ():
            found = found.get(part, _REQUIRED) if isinstance(found, dict) else _REQUIRED
        if found is _REQUIRED:
            if default is _REQUIRED:
                hint = keys.suggestion(name, {*flat, *self._book.tracks})
                raise KeyError(f"Unknown key {name!r}. {hint}")
            return default
        if throughput:
            raise ValueError(f"Key {name!r} has no throughput. Log a sum with_throughput=True.")
        return found

    def reduce(self) -> Results:
        """Ends an interval, and returns all results as a nested dict to pickle, merge or write."""
        with self._lock:
            return self._book.reduce()

    def delete(self, *key: Key, key_error: bool = True) -> None:
        """Forgets a key, or all under it, with values and settings. Unknown keys raise if asked."""
        name = keys.as_key(key)
        with self._lock:
            doomed = self._book.under(name)
            if key_error and not doomed:
                raise KeyError(f"Unknown key {name!r}. {keys.suggestion(name, self._book.tracks)}")
            self._spelt = {}
            self._book.delete(doomed)

    def reset(self) -> None:
        """Forgets every key."""
        with self._lock:
            self._spelt, self._book = {}, Book(self._lock)

    def get_state(self) -> dict[str, Any]:
        """Everything that `set_state` needs. It is JSON if all the logged items are."""
        with self._lock:
            return stored.encode(self._book)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replaces all keys with those of a state. Throughputs start anew."""
        with self._lock:
            self._spelt, self._book = {}, stored.decode(state, self._lock)

    def __contains__(self, key: Key) -> bool:
        name = keys.as_key(key)
        with self._lock:
            return name in self._book or self.peek(name, default=self) is not self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), self.get_state()

    __setstate__ = set_state

    def __repr__(self) -> str:
        return f"MetricsLogger(keys={list(self._book.tracks)})"

    def _log(self, values: dict[str, Any], options: Options, shares: Sequence[Share] = ()) -> None:
        tracks, settings, entries = self._book.tracks, {}, {}
        for name, value in values.items():
            settings[name] = self._settings(name, options)
            reducer = tracks[name].reducer if name in tracks else reducer_for(settings[name])
            entries[name] = reducer.capture(name, value)
        if shares:
            self._book.merge(shares, settings)
        elif not settings.keys() <= tracks.keys():
            self._book.declare(settings)
        for name, entry in entries.items():
            tracks[name].append(entry)

    def _settings(self, name: str, options: Options) -> Settings:
        """The key's own settings if it has some, with a warning if the options differ."""
        track = self._book.tracks.get(name)
        if track is None:
            return parse(name, options)
        if track.settings.statistic == "ratio":
            raise ValueError(f"Key {name!r} is the throughput of a timed block. Use another key.")
        spelling = tuple((_DEFAULTS | options).values())
        with contextlib.suppress(ValueError):  # percentiles may be an array
            if spelling in (_NO_OPTIONS, track.spelling):
                return track.settings
        asked = parse(name, options)
        if options.get("clear_on_reduce") is None and options.get("reduce") != "lifetime_sum":
            asked = dataclasses.replace(asked, clear=track.settings.clear)
        gains_throughput = asked.throughput and not track.settings.throughput
        if track.settings.recipe is None and (asked != track.settings or gains_throughput):
            warnings.warn(
                f"Key {name!r} stays {track.settings}, as its first call said, and does not become "
                f"{asked}. Use another key, or delete this one first.",
                stacklevel=4,
            )
        track.spelling = spelling
        return track.settings


def _given(options: dict[str, Any]) -> Any:
    return {name: value for name, value in options.items() if value is not _DEFAULTS[name]}


def _prefix(key: Key | None) -> str:
    return "" if key is None or key == () else keys.as_key(key)
