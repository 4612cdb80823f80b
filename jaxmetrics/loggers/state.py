"""The stored form of a logger: dicts, lists, strings and numbers, apart from logged items."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxmetrics.core.exact import float_dtype
from jaxmetrics.core.metric import Metric, settings_of
from jaxmetrics.loggers.accumulator import Increment
from jaxmetrics.loggers.exports import Ledger
from jaxmetrics.loggers.formulas import Function
from jaxmetrics.loggers.merging import MergingStore
from jaxmetrics.loggers.metrics import DeviceState, Formula, canonical, metric_for
from jaxmetrics.loggers.reducers import Part, Skipped

FORMAT = "jaxmetrics.MetricsLogger"
VERSION = 1

_MOST_SENDERS = 16  # a worker may be restored several times before a parent hears of it
_SETTINGS = ("statistic", "clear", "window", "ema_coeff", "percentiles", "throughput")


def encode(store: MergingStore, *, as_json: bool) -> dict[str, Any]:
    """`as_json` leaves out the functions of `Derived` keys."""
    accumulators = store.accumulators

    def values(key: str, part: Part, skipped: Skipped) -> dict[str, Any]:
        is_absent = part is None or (as_json and isinstance(part, Function))
        stored = None if is_absent else accumulators[key].reducer.encode(part)
        return {"values": stored, "nonfinite": np.asarray(skipped).tolist()}

    settings = {key: _encode_settings(each.metric) for key, each in accumulators.items()}
    store.settle(accumulators.values())
    store.ledger.seal(accumulators, saved=True)
    return {
        "format": FORMAT,
        "version": VERSION,
        "keys": {k: settings[k] | values(k, x.held, x.skipped) for k, x in accumulators.items()},
        # Lists, since checkpoint libraries may sort a dict.
        "unsent": [
            {"name": name, "keys": {key: values(key, *each) for key, each in delta.items()}}
            for name, delta in store.ledger.unsent.items()
        ],
        "seen": [name for names in store.ledger.seen.values() for name in names],
        "senders": [*store.forebears, store.sender][-_MOST_SENDERS:],
        "loggers": store.loggers_in_totals(),
    }


def decode(state: Any, lock: threading.RLock) -> MergingStore:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise ValueError(
            f"Expected what MetricsLogger.get_state() returned, but got {state!r:.80}. "
            "States from RLlib cannot be read; carry their totals over with set_value."
        )
    if state.get("version") != VERSION:
        raise ValueError(
            f"This state has format version {state.get('version')!r}, but this release of "
            f"jaxmetrics knows only version {VERSION}. Upgrade jaxmetrics."
        )
    store = MergingStore(lock)

    def increments(by_key: dict[str, Any]) -> Iterator[tuple[str, Increment]]:
        for key, stored in by_key.items():
            values, skipped = stored["values"], stored["nonfinite"]
            part = None if values is None else store.accumulators[key].reducer.decode(values)
            yield key, Increment(part, np.array(skipped) if np.ndim(skipped) else int(skipped))

    try:
        store.declare({key: _decode_settings(stored) for key, stored in state["keys"].items()})
        for key, (part, skipped) in increments(state["keys"]):
            store.accumulators[key].held, store.accumulators[key].skipped = part, skipped
            store.accumulators[key].report({})  # a damaged part fails here
        unsent = {each["name"]: dict(increments(each["keys"])) for each in state["unsent"]}
        store.ledger = Ledger(unsent, state["seen"])
        store.forebears = tuple(state.get("senders", ()))
        store.restored = dict(state.get("loggers", {}))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot restore this state ({type(error).__name__}: {error}). The logger is unchanged."
        ) from error
    return store


def _encoded(setting: Any) -> Any:
    if isinstance(setting, Metric):
        settings = {name: _encoded(each) for name, each in settings_of(setting).items()}
        return {"metric": _class_name(type(setting)), "settings": settings}
    if type(setting) is tuple:
        return list(map(_encoded, setting))
    return setting.item() if isinstance(setting, np.number | np.bool_) else setting


def _encode_settings(metric: Metric) -> dict[str, Any]:
    """The arguments from which `metric_for` makes this metric again, or else its recipe."""
    fields, recipe = vars(metric), None
    name = fields.get("reduce") or fields.get("style") or type(canonical(metric)).__name__.lower()
    if isinstance(metric, DeviceState):
        name = "device"
        recipe = _encoded(metric.metric) | {"replicated": metric.replicated, "dtype": metric.dtype}
    elif isinstance(metric, Formula):
        name, recipe = "derived", _encoded(metric)
    return {
        "statistic": name,
        "clear": not metric.lifetime,
        "window": None if name == "item" else fields.get("size"),
        "ema_coeff": fields.get("coeff"),
        "percentiles": list(fields.get("percentiles", ())),
        "recipe": recipe,
        "throughput": fields.get("span"),
    }


def _decode_settings(stored: dict[str, Any]) -> Metric:
    recipe = stored["recipe"]
    if recipe is None:
        return metric_for(**{name: stored[name] for name in _SETTINGS})
    metric = _decoded(recipe)
    if stored["statistic"] == "derived":
        return metric
    if recipe["dtype"] != str(float_dtype()):
        raise ValueError(f"it holds {recipe['dtype']} metrics: set jax_enable_x64 as it was")
    return DeviceState(metric, recipe["replicated"], recipe["dtype"], lifetime=metric.lifetime)


def _decoded(stored: Any) -> Any:
    """Finds a metric among the classes that are already defined: it imports nothing."""
    if not isinstance(stored, dict):
        return tuple(map(_decoded, stored)) if isinstance(stored, list) else stored
    classes = {_class_name(each): each for each in _subclasses(Metric)}
    if stored["metric"] not in classes:
        raise ValueError(f"it holds a {stored['metric']}: define or import that class first")
    metric = object.__new__(classes[stored["metric"]])
    Metric.__setstate__(metric, {name: _decoded(each) for name, each in stored["settings"].items()})
    return metric


def _class_name(kind: type) -> str:
    ours = kind.__module__.startswith("jaxmetrics.")
    return kind.__name__ if ours else f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
