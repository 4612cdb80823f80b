"""Hyper-parameters as flat dicts of plain values, which read the same after a restart."""

import argparse
import dataclasses
import enum
import functools
import re
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.results.secrets import without_secrets

_MOST_ELEMENTS = 1000  # a larger array is data, and is only described
_ADDRESS = re.compile(" at 0x[0-9a-fA-F]+")


def job_config(config: Any) -> dict[str, Any]:
    """The whole job's hyper-parameters, by slash-separated key."""

    def described(value: Any) -> Any:
        is_data = isinstance(value, np.ndarray | jax.Array) and value.size > _MOST_ELEMENTS
        return f"{value.dtype}{list(value.shape)}" if is_data else plain(value)

    return without_secrets({name: described(x) for name, x in _flat(config, is_job=True).items()})


def run_config(config: Any, shape: tuple[int, ...] = ()) -> dict[str, Any]:
    """A call's own entries. Each is a tracer, or a list of a plain value for each run."""
    return {name: _by_run(name, x, shape) for name, x in _flat(config, is_job=False).items()}


def plain(value: Any) -> Any:
    """None, a bool, a number, a string or a list of them. A float32 3e-4 becomes 0.0003."""
    if isinstance(value, enum.Enum):
        return value.name
    if _is_random_key(value):
        return plain(jax.random.key_data(value))
    if isinstance(value, np.ndarray | jax.Array):
        array = np.asarray(value)
        return [plain(item) for item in array] if array.ndim else plain(array[()])
    if isinstance(value, np.generic):
        return (
            float(str(value)) if jnp.issubdtype(value.dtype, jnp.floating) else plain(value.item())
        )
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Set):
        return sorted(map(plain, value), key=str)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [plain(item) for item in value]
    is_named = callable(value) and not isinstance(value, functools.partial)
    return _ADDRESS.sub("", str(getattr(value, "__name__", value) if is_named else value))


def _by_run(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    if _is_random_key(value):
        raise TypeError(f"config {name!r} is a random key. Pass the integer that seeded it.")
    is_traced = isinstance(value, jax.core.Tracer)
    array = value if is_traced else np.array(_as_settings(value), object)
    fits = array.ndim == len(shape) and all(
        size in (1, full) for size, full in zip(array.shape, shape, strict=True)
    )
    if not (fits or array.size == 1):
        raise ValueError(
            f"config {name!r} has shape {array.shape}, but the seed axes have {shape}. Pass one "
            "value for each run, or a tuple for one setting such as the widths of layers."
        )
    if is_traced:
        return jax.lax.stop_gradient(array.reshape(()))
    values = np.broadcast_to(array if fits else array.reshape(()), shape).ravel().tolist()
    settings = (str(tuple(each)) if isinstance(each, list) else each for each in values)
    return [without_secrets(each, name) for each in settings]


def _as_settings(value: Any) -> Any:
    """Lists and arrays hold a value for each run, but a tuple is one setting."""
    if isinstance(value, list):
        return [_as_settings(item) for item in value]
    return str(without_secrets(tuple(plain(value)))) if isinstance(value, tuple) else plain(value)


def _is_random_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _flat(config: Any, is_job: bool) -> dict[str, Any]:
    def leaves(name: str, node: Any) -> Iterator[tuple[str, Any]]:
        keys.check_depth(name)
        children = _fields(node)
        if children is None and is_job and isinstance(node, list | tuple):
            children = dict(enumerate(node)) if any(map(_fields, node)) else None
        if children is None:
            yield name, node
        for key, child in (children or {}).items():
            yield from leaves(keys.join(name, str(plain(key))), child)

    if config is None:
        return {}
    if _fields(config) is None:
        raise TypeError(
            f"config is a dict or a dataclass instance, but got a {type(config).__name__}."
        )
    return keys.unique(leaves("", config))


def _fields(node: Any) -> Mapping[Any, Any] | None:
    """The entries of anything that programs keep their settings in."""
    if isinstance(node, type):
        return None
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    if isinstance(node, argparse.Namespace | types.SimpleNamespace):
        return vars(node)
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        return node._asdict()
    return dict(node.items()) if callable(getattr(node, "items", None)) else None
