"""Saves and restores what linen and Haiku change in Python while a model is being traced.

Both count random keys and name submodules in mutable dicts, so tracing a function once more would
change the model's later random draws. nnx needs nothing here: it refuses changes from inside
another trace.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flax import struct

_Place = tuple[dict, Any]  # a dict, and one of its keys


@struct.dataclass
class Snapshot:
    """The state of the models that are being called. Its arrays may be swapped for others."""

    values: list[Any]
    restorers: tuple[Callable[[Any], None], ...] = struct.field(pytree_node=False)

    def restore(self) -> None:
        for restorer, value in zip(self.restorers, self.values, strict=True):
            restorer(value)


def snapshot() -> Snapshot:
    return _of([*_linen_counters(), *_linen(), *_haiku()])


def key_counters() -> Snapshot:
    """Only the numbers of keys that linen's modules have drawn."""
    return _of(list(_linen_counters()))


def total_draws() -> int:
    return sum(map(sum, key_counters().values))


def _of(saved: list[tuple[Any, Callable]]) -> Snapshot:
    return Snapshot([value for value, _ in saved], tuple(restorer for _, restorer in saved))


def _linen_modules() -> list[Any]:
    linen = sys.modules.get("flax.linen.module")
    stack = linen._context.module_stack if linen else ()
    return [module for module in stack if module is not None and module.scope is not None]


def _linen_roots() -> Iterable[Any]:
    return {id(module.scope.root): module.scope.root for module in _linen_modules()}.values()


def _linen_counters() -> Iterator[tuple[Any, Callable]]:
    return (_saved(root.rng_counters, are_counters=True) for root in _linen_roots())


def _linen() -> Iterator[tuple[Any, Callable]]:
    yield from (_saved(root._variables) for root in _linen_roots())
    for module in _linen_modules():
        names = module.scope.reservations, module._state.autoname_cursor, module._state.children
        yield from map(_saved, names)


def _haiku() -> Iterator[tuple[Any, Callable]]:
    haiku = sys.modules.get("haiku._src.base")
    if haiku is None or not haiku.inside_transform():
        return
    frame = haiku.current_frame()
    yield from map(_saved, (frame.params, frame.state or {}, frame.counter_stack.peek()))
    names = frame.used_names_stack.peek()
    yield set(names), names.intersection_update
    if (sequence := frame.rng_stack.peek()) is not None:
        yield sequence.internal_state, sequence.replace_internal_state


def _saved(root: dict, are_counters: bool = False) -> tuple[list[Any], Callable]:
    """The leaves of nested dicts, and what puts them back in place, since others hold the dicts."""
    places = list(_places(root))
    known = {(id(holder), name) for holder, name in places}

    def restore(values: list[Any]) -> None:
        for holder, name in _places(root):
            if (id(holder), name) in known:
                continue
            if are_counters:  # a submodule that was set up meanwhile still needs its counter
                holder[name] = 0
            else:
                del holder[name]
        for (holder, name), value in zip(places, values, strict=True):
            holder[name] = value

    return [holder[name] for holder, name in places], restore


def _places(holder: dict) -> Iterator[_Place]:
    for name, value in list(holder.items()):
        yield from _places(value) if isinstance(value, dict) else [(holder, name)]
