"""`scope`, and the notes that are left on JAX's name stack.

JAX records its name stack on every equation, and keeps it through every transformation, but does
not count it in a cache key. So a scope holds for a function that was traced earlier under another
one, and for a backward pass. A thread-local prefix would get both wrong.
"""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import jax
from jax.extend.source_info_util import NameStack

from jaxmetrics.core import keys
from jaxmetrics.taps.primitives import collecting


class Note(str):
    """A name for `jax.named_scope` that only equals itself."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


class _Prefix(Note):
    pass


class _Remembered(_Prefix):
    """The scopes in which a pullback was made. It may well be called in some of them again."""


_Kind = TypeVar("_Kind", bound=Note)


@contextlib.contextmanager
def scope(prefix: keys.Key) -> Iterator[None]:
    """Puts the keys of the taps in a `with` block under `prefix`.

    It applies to `tap`, `tap_grad`, `watch` and `Tracked`, also in functions that were jitted
    earlier. Scopes nest. Only those that are entered inside `collect` count.

    Args:
        prefix: Goes before every key.

    Example:
        >>> def network(x):
        ...     return jm.tap("output", 2 * x)
        >>> def both(x):
        ...     with jm.scope("actor"):
        ...         network(x)
        ...     with jm.scope("critic"):
        ...         network(-x)
        >>> jm.summarize(jm.collect(both)(jm.Metrics(), 1.0)[1])
        {'actor': {'output': 2.0}, 'critic': {'output': -2.0}}
    """
    name = _Prefix(keys.as_key(prefix))
    with jax.named_scope(name) if collecting.value else contextlib.nullcontext():
        yield


def notes(names: NameStack, kind: type[_Kind]) -> list[_Kind]:
    """The notes of one kind, outermost first. A backward pass can repeat one, which counts once."""
    return list(dict.fromkeys(each.name for each in names.stack if isinstance(each.name, kind)))


def remembered(names: NameStack) -> NameStack:
    """The scopes on a name stack, for equations that will run somewhere else."""
    prefix = prefix_of(names, "")
    return NameStack().extend(_Remembered(prefix)) if prefix else NameStack()


def prefix_of(names: NameStack, outer: str) -> str:
    """The prefix `outer`, followed by the scopes on a name stack."""
    for note in notes(names, _Prefix):
        parts, entered = note.split("/"), iter(outer.split("/"))
        while isinstance(note, _Remembered) and parts and parts[0] in entered:
            del parts[0]
        outer = keys.join(outer, *parts)
    return outer
