"""The arguments of a report, checked against the declaration while the caller can still react."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.exact import Array
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import resolve
from jaxmetrics.engine.layout import Entry
from jaxmetrics.engine.metrics import Metrics, entries_of, formulas_of, layouts_of
from jaxmetrics.results.kinds import ARRAY_KINDS, Kind
from jaxmetrics.results.record import Run
from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.stats.simple import Counter, Sum

Keys = str | Sequence[keys.Key]
Against = Keys | Mapping[str, Any]
Axes = tuple[str, ...]

RATE_SUFFIX = "_per_second"
OWN_STEP = ""  # the name of `step` itself, beside those of the `against=` axes


@dataclasses.dataclass(frozen=True)
class Request:
    """The checked arguments that say how results become records."""

    prefix: str = ""
    step_key: str | None = None
    rates: dict[str, bool] = dataclasses.field(default_factory=dict)  # key: is it lifetime?
    against: tuple[str, ...] = ()
    kinds: dict[str, Kind] = dataclasses.field(default_factory=dict)
    axes: Axes = ()
    curves: int = 0  # equal for reports of the same keys


def request_for(
    metrics: Metrics,
    step: Any,
    prefix: keys.Key,
    rates: Keys,
    against: Against,
    kinds: Mapping[Any, Any] | None,
    axes: Axes = (),
) -> Request:
    rated = [_rated(metrics, key) for key in _listed(rates)]
    if isinstance(against, Mapping):
        declared = [*entries_of(metrics), *dict(formulas_of(metrics))]
        others = names_of_steps(against, declared)
    else:
        others = tuple(_clock(metrics, key, "against") for key in _listed(against))
    return Request(
        checked_prefix(prefix),
        _clock(metrics, step, "step") if isinstance(step, str | tuple) else None,
        {entry.key: entry.metric.lifetime for entry in rated},
        others,
        _checked_kinds(metrics, kinds) if kinds else {},
        axes,
        hash((checked_prefix(prefix), *layouts_of(metrics))),
    )


def names_of_steps(against: Mapping[str, Any], taken: Collection[str]) -> tuple[str, ...]:
    """The names of other x axes, whose values join the results that are `taken`."""
    names = tuple(map(keys.as_key, against))
    for name in names:
        keys.check_not_reserved(name)
        clashes = [key for key in taken if keys.overlap(key, name)]
        if clashes:
            raise ValueError(
                f"against= gives a value for {name!r}, which would hide the key {clashes[0]!r}. "
                "Choose another name, or pass a list of Counters' keys."
            )
    return names


def given_steps(step: Any, against: Against, request: Request) -> dict[str, Array]:
    """The steps that come from the caller and not from a `Counter`, by name."""
    remedy = "Pass an integer or, with Metrics, a Counter's key"
    steps = {} if request.step_key else {OWN_STEP: checked_integers("step", step, remedy)}
    if isinstance(against, Mapping):
        for name, value in zip(request.against, against.values(), strict=True):
            steps[name] = checked_integers(f"against[{name!r}]", value)
    return steps


def checked_axes(axes: str | Sequence[str], batch_shape: tuple[int, ...]) -> Axes:
    names = (axes,) if isinstance(axes, str) else tuple(axes)
    if not names and math.prod(batch_shape) == 1:
        return ("device",) * len(batch_shape)
    if len(names) != len(batch_shape) or not set(names) <= {"device", "seed", "time"}:
        raise ValueError(
            f"The state has the leading axes {batch_shape}, but got axes={axes!r}. Name each one: "
            "'device' (combined), 'seed' (one run each) or 'time' (one record each)."
        )
    return names


def steps_along(steps: Array, axes: Axes, batch_shape: tuple[int, ...]) -> Array:
    """Steps that broadcast against the axes that are left once devices are combined."""
    left = [(name, size) for name, size in zip(axes, batch_shape, strict=True) if name != "device"]
    times = tuple(size for name, size in left if name == "time")
    if steps.shape == tuple(size for _, size in left):
        return steps
    if steps.shape == batch_shape:
        return steps[tuple(0 if name == "device" else slice(None) for name in axes)]
    if steps.shape == times:
        return steps.reshape([size if name == "time" else 1 for name, size in left])
    raise ValueError(
        f"step has shape {steps.shape}, but the axes {axes} have sizes {batch_shape}. Pass a "
        f"Counter's key, or steps shaped {times}: one for each record of a run."
    )


def checked_prefix(prefix: keys.Key) -> str:
    if prefix == "":
        return ""
    key = keys.as_key(prefix.removesuffix("/") if isinstance(prefix, str) else prefix)
    keys.check_not_reserved(key)
    return key


def checked_integers(name: str, value: Any, remedy: str = "Pass an integer") -> Array:
    """Integers in an array that the caller can no longer change or donate."""
    array = jnp.copy(value) if isinstance(value, jax.Array) else np.array(value)
    if array.dtype.kind not in "iu":
        raise TypeError(f"Got {name}={value!r:.80}. {remedy}.")
    return array


def checked_run(run: Any) -> Run:
    if run is None or isinstance(run, str):
        return without_secrets(run)
    return int(checked_integers("run", run, "Pass a seed's index or a name"))


def _checked_kinds(metrics: Metrics, given: Mapping[Any, Any]) -> dict[str, Kind]:
    kinds, declared = keys.flatten(given), [*entries_of(metrics), *dict(formulas_of(metrics))]
    for key, kind in kinds.items():
        if kind not in ARRAY_KINDS:
            raise ValueError(f"Key {key!r} got the kind {kind!r}. Pass one of {ARRAY_KINDS}.")
        if not any(keys.overlap(key, other) for other in declared):
            raise KeyError(
                f"kinds= names the unknown key {key!r}. {keys.suggestion(key, declared)}"
            )
    return kinds


def _listed(given: Keys) -> Sequence[keys.Key]:
    return [given] if isinstance(given, str) else given


def _find(metrics: Metrics, key: str) -> Entry | None:
    found = (at.entries[at.rows[key]] for at in layouts_of(metrics) if key in at.rows)
    return next(found, None)


def _entry(metrics: Metrics, key: keys.Key, argument: str) -> Entry:
    name = keys.as_key(key)
    entry = _find(metrics, name)
    if entry is None:
        hint = keys.suggestion(name, entries_of(metrics))
        raise KeyError(f"{argument}= names the unknown key {name!r}. {hint}")
    return entry


def _stored(entry: Entry) -> Metric:
    """The metric inside any wrappers that only route or replicate it."""
    return resolve(entry.metric).canonical()


def _clock(metrics: Metrics, key: keys.Key, argument: str) -> str:
    entry = _entry(metrics, key, argument)
    stored = _stored(entry)
    if not (isinstance(stored, Counter) and stored.lifetime and stored.shape == ()):
        raise TypeError(
            f"{argument}= needs a scalar, lifetime Counter, but {entry.key!r} is "
            f"{entry.metric!r}. Name a key that is declared as Counter()."
        )
    return entry.key


def _rated(metrics: Metrics, key: keys.Key) -> Entry:
    entry = _entry(metrics, key, "rates")
    if not isinstance(_stored(entry), Counter | Sum):
        raise TypeError(
            f"rates= needs a total, but {entry.key!r} is {entry.metric!r}. Name a Counter or a Sum."
        )
    if _find(metrics, entry.key + RATE_SUFFIX):
        raise ValueError(f"The rate of {entry.key!r} would hide the key of that name. Rename it.")
    return entry
