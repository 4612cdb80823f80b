"""The reward and info fields that `Episodes` tracks: declaring and finding them."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxmetrics.core import keys
from jaxmetrics.engine.values import as_numbers

SUFFIXES = ("step", "max", "min", "last", "any")
_SUFFIX = re.compile(r"@([^/]*)")


@dataclasses.dataclass(frozen=True)
class Field:
    """One leaf of an environment's reward or info."""

    key: str  # empty for a reward that is a bare array
    shape: tuple[int, ...]

    @property
    def suffix(self) -> str:
        """The innermost suffix on the field's path, or `"sum"`."""
        return ["sum", *_SUFFIX.findall(self.key)][-1]


def declare(name: str, example: Any) -> tuple[Field, ...]:
    """The fields of an example of one environment's value, in alphabetical order."""
    leaves = keys.unique((key, leaf) for key, leaf, _ in keys.walk(example, lambda _: False))
    keys.check_no_parents(leaves)
    fields = []
    for key, leaf in sorted(leaves.items()):
        what = f"The example of {keys.join(name, key)!r}"
        shape = (leaf if isinstance(leaf, jax.ShapeDtypeStruct) else as_numbers(what, leaf)).shape
        if 0 in shape:
            raise ValueError(f"{what} has the empty shape {shape}. Leave the field out.")
        fields.append(Field(key, shape))
    return tuple(fields)


def declare_info(example: Any) -> tuple[Field, ...]:
    fields = declare("info", example)
    for field in fields:
        if not field.key:
            raise TypeError("Episodes got a bare info example. Pass a dict, as in {'cost': 0.0}.")
        if not set(_SUFFIX.findall(field.key)) <= set(SUFFIXES):
            raise ValueError(
                f"Info field {field.key!r} has an unknown suffix. Use none for the sum, or one of "
                f"{', '.join('@' + suffix for suffix in SUFFIXES)} (@step is the mean)."
            )
    return fields


def read_rewards(fields: Sequence[Field], reward: Any) -> list[Any]:
    """Every leaf of the reward, which must have just the declared fields."""
    leaves = keys.unique((key, leaf) for key, leaf, _ in keys.walk(reward, lambda _: False))
    declared = [field.key for field in fields]
    if sorted(leaves) != declared:
        raise ValueError(
            f"'reward' has the fields {[keys.join('reward', key) for key in sorted(leaves)]}, but "
            f"Episodes expects {[keys.join('reward', key) for key in declared]}. Pass arrays (not "
            "lists), and give Episodes an example of one environment's reward as reward=."
        )
    return [leaves[key] for key in declared]


def read_info(key: str, info: Any) -> Any:
    """One declared field, spelt with or without its suffixes. The rest of `info` is not read."""
    value = _find(info, key.split("/"))
    if value is None:
        plain = _SUFFIX.sub("", key)
        known = map(str, info) if isinstance(info, Mapping) else ()
        raise KeyError(
            f"Info field {key!r} was declared, but info has no {plain!r}. "
            f"{keys.suggestion(plain, known)} Pass it on every step, as NaN where it has no value."
        )
    return value


def _find(node: Any, parts: list[str]) -> Any:
    if not parts or node is None:
        return node
    for taken in range(1, len(parts) + 1):  # a dict's key may itself hold slashes
        name = "/".join(parts[:taken])
        for spelling in dict.fromkeys([name, _SUFFIX.sub("", name)]):
            found = _find(_child(node, spelling), parts[taken:])
            if found is not None:
                return found
    return None


def _child(node: Any, name: str) -> Any:
    if isinstance(node, Mapping):
        spelt = (key for key in node if name == ("/".join(key) if type(key) is tuple else str(key)))
        return node.get(next(spelt, name))
    if isinstance(node, Sequence) and name.isdigit():
        return node[int(name)] if int(name) < len(node) else None
    return None if hasattr(node, "dtype") else getattr(node, name, None)
