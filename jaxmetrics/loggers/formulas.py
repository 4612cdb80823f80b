"""`Derived` keys. Such a key's part is its function, so it reaches a parent as values do."""

import contextlib
import dataclasses
import pickle
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.keys import overlap
from jaxmetrics.engine.derived import Derived, DerivedReadings, derive
from jaxmetrics.host.results import fetch
from jaxmetrics.loggers.metrics import Formula
from jaxmetrics.loggers.reducers import Part, Reducer
from jaxmetrics.results.kinds import Flat, value_of


@dataclasses.dataclass(frozen=True)
class Function:
    """A user's function. If it cannot be pickled or found again, it is unpickled as None."""

    call: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        with contextlib.suppress(Exception):  # by name, since pickle refuses jitted functions
            name = f"{self.call.__module__}:{self.call.__name__}"
            if pkgutil.resolve_name(name) is self.call:
                return _found, (pkgutil.resolve_name, name)
        with contextlib.suppress(Exception):
            return _found, (pickle.loads, pickle.dumps(self.call))
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "Function":
        return self


def _found(load: Callable[[Any], Any], stored: str | bytes) -> Function | None:
    with contextlib.suppress(AttributeError, ImportError):
        return Function(load(stored))
    return None


def formula_for(key: str, derived: Derived) -> Formula:
    """The formula of a `Derived` key whose inputs have their full names."""
    starts = [0, *(at + 1 for at, letter in enumerate(key) if letter == "/")]
    start = max(at for at in starts if all(name.startswith(key[:at]) for name in derived.keys))
    return Formula(key[start:], tuple(name[start:] for name in derived.keys), lifetime=True)


class Functions(Reducer):
    """The reducer of a `Formula`."""

    def capture(self, value: Any, /) -> Any:
        raise ValueError(f"Key {self.key!r} is Derived, so it takes no values. Use another key.")

    def placed(self, part: Part) -> Derived | None:
        """The `Derived`, with its inputs' full names. None if they or the function were lost."""
        if part is None or not f"/{self.key}".endswith(f"/{self.metric.path}"):
            return None
        parent = self.key.removesuffix(self.metric.path)
        return Derived(part.call, *(parent + name for name in self.metric.inputs))

    def report(self, part: Part, into: Flat) -> None:
        """Adds nothing. `add_derived` adds its result, once the inputs have been read."""

    def encode(self, part: Part) -> Any:
        return part

    decode = encode

    def _then(self, earlier: Part, later: Part) -> Part:
        return later


def overlaps(name: str, others: Iterable[str]) -> bool:
    return any(overlap(name, other) for other in others)


def add_derived(
    formulas: Mapping[str, Derived | None], read: Set[str], unread: Set[str], into: Flat
) -> list[str]:
    """Adds the results of the formulas whose input keys were all read, and returns the others."""
    ready = {key: each for key, each in formulas.items() if each is not None}
    for _ in formulas:  # a formula that drops out may take others with it
        known, missing = {*read, *ready}, unread - ready.keys()
        ready = {
            key: each
            for key, each in ready.items()
            if all(overlaps(name, known) and not overlaps(name, missing) for name in each.keys)
        }
    wanted = {name for each in ready.values() for name in each.keys}
    inputs = {
        key: jnp.asarray(np.asarray(value_of(result), np.float64))
        for key, result in into.items()
        if overlaps(key, wanted)
    }
    DerivedReadings(fetch(derive(tuple(ready.items()), inputs))).on_host(into)
    return [key for key in formulas if key not in ready]
