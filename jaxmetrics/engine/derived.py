"""Results that are functions of other results, such as a perplexity from a mean loss.

Such a function must be applied after devices and steps are merged, so a `Derived` key has no state.
`Metrics` keeps it as static data, and `derive` evaluates all of them whenever results are read.
"""

import collections
import dataclasses
import functools
import graphlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

import jax.numpy as jnp
from flax import struct

from jaxmetrics.core import keys
from jaxmetrics.core.axes import vmap_over
from jaxmetrics.core.exact import Array
from jaxmetrics.core.keys import Key, as_key
from jaxmetrics.results.kinds import Flat

_LONGEST_CHAIN = 100  # XLA repeats the whole chain for each of its results, so time grows squared


@final
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Derived:
    """A result that is computed from other keys' results, such as a perplexity from a mean loss.

    It has no state, and you log nothing to it. Its function runs whenever results are read, after
    steps and devices have been merged. One `Derived` key can read another, in a chain of up to 100.

    >>> metrics = jm.Metrics({"variance": jm.Mean(), "std": jm.Derived(jnp.sqrt, "variance")})
    >>> jm.summarize(metrics.update({"variance": jnp.array([2.0, 16.0])}))
    {'std': 3.0, 'variance': 9.0}

    Args:
        function: A JAX function that returns an array or a dict of arrays. With several seeds, it
            is applied to each seed's results. Counts reach it as floats, as `Metrics.compute` gives
            them. Functions are compared by identity, so a new `lambda` makes a step compile again.
            Checkpoints do not depend on it.
        *keys: The keys of its arguments, which are looked up in the dict in which this is declared.
            A result with several parts, such as that of a `By` with named groups, arrives as a
            dict. To get one part, name it, as in `"grad/std"`.
    """

    function: Callable[..., Any]
    keys: tuple[str, ...]

    def __init__(self, function: Callable[..., Any], *keys: Key) -> None:
        if not callable(function) or not keys:
            raise TypeError(
                f"Derived got {(function, *keys)!r:.80}. Pass a function and the keys that it "
                "takes, as in Derived(jnp.exp, 'loss')."
            )
        vars(self).update(function=function, keys=tuple(map(as_key, keys)))

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", repr(self.function))
        return f"Derived({name}, {', '.join(map(repr, self.keys))})"


Formulas = tuple[tuple[str, Derived], ...]  # sorted by key; their arguments' keys are in full


def placed(key: str, derived: Derived, parent: str) -> tuple[str, Derived]:
    """A declared key, with the full names of its inputs."""
    keys.check_not_reserved(key)
    return key, Derived(derived.function, *(keys.join(parent, name) for name in derived.keys))


def joined(old: Formulas, new: Iterable[tuple[str, Derived]], others: Iterable[str]) -> Formulas:
    """The old and new formulas together. Raises if a key is used twice, here or in `others`."""
    formulas, taken = dict(old), set(others)
    for key, derived in new:
        if formulas.setdefault(key, derived) != derived:
            raise ValueError(
                f"Key {key!r} is declared as {formulas[key]!r}, but now got {derived!r} (functions "
                "compare by identity). Use the same one, or another key."
            )
    if clashes := sorted(taken & formulas.keys()):
        raise ValueError(
            f"Key {clashes[0]!r} is {formulas[clashes[0]]!r}, so it takes no values and no metric. "
            "Log to the keys that it is derived from instead."
        )
    keys.check_no_parents([*taken, *formulas])
    if len(formulas) > len(old):
        _in_order(formulas)  # refuses a cycle or a long chain now, and not at the first report
    return tuple(sorted(formulas.items(), key=lambda item: item[0]))


def derive(formulas: Formulas, results: Mapping[str, Any]) -> dict[str, Array]:
    """The flat derived results, from one seed's flat results."""
    by_key, known, derived = dict(formulas), dict(results), dict[str, Array]()
    for key in _in_order(by_key):
        formula = by_key[key]
        found = _evaluated(key, formula, [_argument(key, name, known) for name in formula.keys])
        known |= found
        derived |= found
    return derived


def _in_order(formulas: Mapping[str, Derived]) -> list[str]:
    """The derived keys, each after those whose results it reads."""
    at_or_under = collections.defaultdict(list)
    for key in formulas:
        for name in (key, *keys.parents(key)):
            at_or_under[name].append(key)

    def needed_for(name: str) -> list[str]:
        return at_or_under[name] + [parent for parent in keys.parents(name) if parent in formulas]

    needs = {
        key: [other for name in formula.keys for other in needed_for(name)]
        for key, formula in formulas.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        raise ValueError(
            f"Key {cycle[0]!r} is derived from itself: {' reads '.join(cycle):.200}. Derive one of "
            "these from another key."
        ) from None
    lengths: dict[str, int] = {}
    for key in order:
        lengths[key] = 1 + max((lengths[other] for other in needs[key]), default=0)
        if lengths[key] > _LONGEST_CHAIN:
            raise ValueError(
                f"Key {key!r} ends a chain of more than {_LONGEST_CHAIN} Derived keys, each of "
                "which reads the one before. Do those steps in one function."
            )
    return order


def _argument(key: str, name: str, known: Mapping[str, Any]) -> Any:
    """The result called `name`: an array, or a nested dict of all the results under it."""
    if name in known:
        return known[name]
    if parts := {k[len(name) + 1 :]: x for k, x in known.items() if k.startswith(f"{name}/")}:
        return keys.nest(parts)
    hint = keys.suggestion(name, known)
    raise KeyError(f"Key {key!r} is derived from the unknown key {name!r}. {hint}")


def _evaluated(key: str, formula: Derived, arguments: Sequence[Any]) -> dict[str, Array]:
    try:
        found = keys.flatten(formula.function(*arguments), key)
        return {name: jnp.asarray(value) for name, value in found.items()}
    except Exception as error:
        for name, argument in zip(formula.keys, arguments, strict=True):
            if isinstance(argument, dict) and type(error) in (TypeError, AttributeError):
                parts = list(keys.flatten(argument, name))
                likely = next((part for part in parts if part.endswith("/mean")), parts[0])
                raise type(error)(
                    f"Key {key!r} is {formula!r}, whose function failed: {error}\nIt got {name!r} "
                    f"as a dict, with the results {parts!s:.200}. Name one of them, such as "
                    f"{likely!r}. To apply a function f to each, as to each group of a By, pass "
                    "functools.partial(jax.tree.map, f)."
                ) from error
        error.add_note(f"Key {key!r} is {formula!r}, which needs a JAX function of arrays.")
        raise


@struct.dataclass
class DerivedReadings:
    """The derived results of a state, beside each group's `Readings`."""

    values: dict[str, Array]

    @classmethod
    def of(cls, formulas: Formulas, results: dict[str, Array], leading: int) -> "DerivedReadings":
        return cls(vmap_over(functools.partial(derive, formulas), leading)(results))

    def on_device(self) -> dict[str, Array]:
        return self.values

    def on_host(self, into: Flat) -> None:
        for key, array in self.values.items():
            wide = array if array.dtype.kind in "biu" else array.astype(float)
            into[key] = wide if wide.ndim else wide.item()
