"""Takes in the dict that `Reporter.write` was given.

The caller may change or donate its values as soon as `write` returns, so `copied` runs at once, in
the caller's thread. Whatever has to wait for a device is left to `on_host`, in the background.
"""

import collections
import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.engine.metrics import Metrics
from jaxmetrics.results import kinds as result_kinds
from jaxmetrics.results.kinds import Flat, Result, infer_kind, is_counted, value_of, with_kind
from jaxmetrics.results.record import flat_of
from jaxmetrics.results.writable import becomes_repr

_IMMUTABLE = (float, int, bool, str, type(None))


def copied(results: Any, kinds: Any = None, edges: Any = None) -> Flat:
    """Flat, checked copies of nested results."""
    values = keys.flatten(results)
    keys.check_no_parents(values)
    if "" in values:
        raise TypeError(
            f"Expected a dict, but got {results!r:.80}. Pass Metrics to Reporter.report."
        )
    # What `MetricsLogger.reduce` returns has kinds of its own.
    flat = flat_of({key: _copy(key, value) for key, value in values.items()}, results)
    edges = keys.flatten(edges) if edges else {}
    kinds = (keys.flatten(kinds) if kinds else {}) | dict.fromkeys(edges, "histogram")
    for name, kind in kinds.items():
        # A table's name stands for all its columns.
        named = [key for key in flat if keys.is_under(key, name)] if kind == "table" else []
        if name not in flat and not named:
            raise KeyError(f"The results have no key {name!r}. {keys.suggestion(name, flat)}")
        if name in edges and not len(edges[name]):  # or else counts would pass for raw values
            kind = "array"
        for key in named or [name]:
            flat[key] = with_kind(key, flat[key], kind, edges.get(key, ()))
    return flat


def on_host(kept: Flat, count_nonfinite: bool = False) -> Flat:
    """Waits for JAX arrays, applies masks, and turns single numbers into Python's."""
    others = {k: x for k, x in kept.items() if type(x) is not float or not math.isfinite(x)}
    reserved = [key for key in kept if key[0] == "_"] if others else []
    above_counts = {parent for key in reserved for parent in keys.parents(key)}
    for key, result in others.items():
        count = _nonfinite(value_of(result)) if count_nonfinite and key[0] != "_" else 0
        if count and not (is_counted(key, kept) or f"{keys.NONFINITE}/{key}" in above_counts):
            kept[f"{keys.NONFINITE}/{key}"] = count
        if type(result) is not Result:
            kept[key] = _plain(result)
            continue
        value = result.value
        if isinstance(value, np.ma.MaskedArray) and result.kind == "histogram":
            value = value.filled(0) if result.edges else value.compressed()
        kept[key] = result._replace(value=_plain(value))
    return kept


def repr_warnings(flat: Flat, known: set[str]) -> Iterator[str]:
    """A warning for each new key whose value writers cannot show. It adds them to `known`."""
    for key, result in flat.items():
        if type(result) is not float and key not in known and becomes_repr(value_of(result)):
            known.add(key)
            yield (
                f"The value of {key!r} is a {type(value_of(result)).__name__} that writers can "
                "keep only as the text of its repr. Pass numbers, arrays, strings, or dicts of "
                "them. Pass a table as a dict of columns, such as frame.to_dict('list'), with "
                f"kinds={{{key!r}: 'table'}}. Log a tracker's own objects with that tracker."
            )


def _copy(key: str, value: Any) -> Any:
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"The value of {key!r} is being traced. Under jit, use Reporter.stream.")
    if isinstance(value, Metrics):
        raise TypeError(f"The value of {key!r} is a Metrics state. Pass it to Reporter.report.")
    if isinstance(value, list | tuple):
        return [_copy(key, item) for item in value]
    if isinstance(value, jax.Array):
        return value.copy()
    if isinstance(value, memoryview):
        return np.array(value)
    with contextlib.suppress(Exception):  # such as an object that holds a lock
        return copy.deepcopy(value)
    return value


def _plain(value: Any) -> Any:
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        if infer_kind(value) == "video":
            return value.filled(0)
        if value.dtype.kind in "OSU":
            return value.tolist()  # with None for what is masked
        if value.ndim == 1 and value.dtype.kind in "iu" and np.ma.any(abs(value) > 2**53):
            return np.array(value.tolist(), object)  # ids, which floats would round
        value = np.where(value.mask, np.nan, value.data)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return np.asarray(value) if value.ndim else value.item()
    return value


def _nonfinite(value: Any) -> int:
    if isinstance(value, int | str):
        return 0
    if isinstance(value, list | collections.deque):
        return sum(map(_nonfinite, value))
    try:
        array = value.compressed() if isinstance(value, np.ma.MaskedArray) else np.asarray(value)
    except (TypeError, ValueError):  # it holds no numbers
        return 0
    return result_kinds.count_nonfinite(array) if jnp.issubdtype(array.dtype, jnp.inexact) else 0
