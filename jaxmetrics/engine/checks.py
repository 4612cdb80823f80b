"""Checks one key's inputs against its metric, while the key can still be named."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.exact import Array, as_floats, namespace
from jaxmetrics.core.protocol import InputMetric, Transform
from jaxmetrics.engine.feeds import Feed, Form, MaskedCounts, each_tick, observe, with_observed
from jaxmetrics.engine.layout import Entry
from jaxmetrics.engine.recipe import Recipe
from jaxmetrics.engine.values import Leading, align, as_flags, as_numbers


def checked_feed(entry: Entry, inputs: Sequence[Feed], over_time: bool) -> Feed:
    """Joins the feeds of a key's sources, for one tick or for several if `over_time`."""
    recipe, metric = entry.recipe, entry.recipe.protocol
    weights = _common_weights(entry, inputs)
    sources = [as_numbers(f"The value of {each.key!r}", each.value) for each in inputs]
    if entry.transform is not None:
        sources[0] = _transformed(inputs[0].key, sources[0], entry.transform, over_time)
    if over_time:
        _check_ticks(inputs, sources)
    inputs, masking = list(inputs), metric.masking
    maskings = (masking,) * len(inputs) if isinstance(masking, str) else masking
    if "pairs" in maskings:
        is_paired = sources[0].shape == sources[1].shape
        maskings = ("observations" if is_paired else "sources",) * 2 + maskings[2:]
    for at in (at for at, each in enumerate(maskings) if each == "sources"):
        sources[at] = _zero_where_masked(inputs[at], sources[at], metric.shape, over_time)
        inputs[at] = dataclasses.replace(inputs[at], masks=())

    # The compiled update prepares the sources, so that not even an eager call copies them. Only
    # integers that JAX would cut to 32 bits must be prepared here.
    narrow = tuple(map(_in_jax_type, sources))
    with _naming(entry):
        if any(array is None for array in narrow):
            observed = _observed_on_host(recipe, sources, over_time)
            form = Form.of(observed)
        else:
            observed = None
            form = _form(recipe, tuple((x.shape, x.dtype) for x in narrow), over_time)
    _check_shape(entry, inputs[0].key, form.outer, over_time)
    if weights and not recipe.behaviour(form, over_time).weighs:
        raise TypeError(
            f"Key {entry.key!r} got a Weighted value, but {entry.metric!r} cannot weigh. Feed it "
            "a plain or Masked value, or declare Mean, Sum, Summary or Ema."
        )

    masks, seen = [], set[int]()
    skipped: MaskedCounts = ()
    awaited: MaskedCounts = ()
    for each, source, masking in zip(inputs, sources, maskings, strict=True):
        full = source.shape if masking == "elements" else form.outer
        fit = functools.partial(_fitted, each.key, form.outer, full, metric.shape, over_time)
        # A source with one element for several observations, as a code can be, may be masked whole.
        spans = len(inputs) > 1 and source.shape == form.outer[: source.ndim]
        for mask in (mask for mask in each.masks if id(mask) not in seen):
            is_own = spans and getattr(mask, "shape", None) == source.shape
            masks.append(fit("mask", Leading(mask) if is_own else mask))
        seen.update(map(id, each.masks))
        counts = Feed("", None, skipped=each.skipped, awaited=each.awaited).around(None, fit)
        skipped, awaited = skipped + counts.skipped, awaited + counts.awaited
    fit = functools.partial(_fitted, inputs[0].key, form.outer, form.outer, metric.shape, over_time)
    wrappings = tuple(masks), tuple(fit("weight", x) for x in weights), skipped, awaited
    if form.rows:
        wrappings = jax.tree.map(lambda array: array[..., None], wrappings)
    feed = Feed("", narrow, *wrappings, form=form)
    return feed if observed is None else with_observed(feed, observed)


def _common_weights(entry: Entry, inputs: Sequence[Feed]) -> tuple[Any, ...]:
    def identity(weight: Any) -> Any:
        weight = weight.array if isinstance(weight, Leading) else weight
        return ("number", weight) if isinstance(weight, int | float) else id(weight)

    weighted = {tuple(map(identity, each.weights)): each for each in inputs if each.weights}
    if len(weighted) > 1:
        names = " and ".join(repr(each.key) for each in weighted.values())
        raise ValueError(
            f"Key {entry.key!r} got different weights on {names}, but an observation has one. "
            "Wrap only one of them, or both together, as in Weighted({...}, weight)."
        )
    return next((each.weights for each in weighted.values()), ())


def _transformed(key: str, numbers: Array, transform: Transform, over_time: bool) -> Array:
    if numbers.dtype.kind not in "biu":  # the transform must not round in half precision
        numbers = jnp.asarray(as_floats(numbers))
    if not (over_time and numbers.ndim):
        value = transform(numbers)
    elif isinstance(numbers, np.ndarray) and len(numbers):  # vmap would cut an int64 to 32 bits
        value = _stacked([transform(tick) for tick in numbers])
    else:
        value = jax.vmap(transform)(numbers)
    return as_numbers(f"The value of {key!r}", value)


def _stacked(ticks: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: namespace(*leaves).stack(leaves), *ticks)


def _check_ticks(inputs: Sequence[Feed], numbers: Sequence[Array]) -> None:
    for each, array in zip(inputs, numbers, strict=True):
        if not array.ndim:
            raise ValueError(
                f"The value of {each.key!r} is a scalar, but extend expects a leading time axis. "
                "Stack the ticks, or use update for one tick."
            )
        if len(array) != len(numbers[0]):
            raise ValueError(
                f"{inputs[0].key!r} has {len(numbers[0])} ticks, but {each.key!r} has "
                f"{len(array)}. Stack both over the same ticks."
            )


def _zero_where_masked(given: Feed, array: Array, kept: tuple[int, ...], over_time: bool) -> Array:
    for mask in given.masks:
        flags = _fitted(given.key, array.shape, array.shape, kept, over_time, "mask", mask)
        array = namespace(flags, array).where(flags, array, np.zeros((), array.dtype))
    return array


def _observed_on_host(recipe: Recipe, sources: list[Array], over_time: bool) -> Feed:
    if over_time and type(recipe.protocol).prepare is not InputMetric.prepare:
        return _stacked([observe(recipe.metric, tick) for tick in zip(*sources, strict=True)])
    return observe(recipe.metric, sources)


def _in_jax_type(array: Array) -> Array:
    if isinstance(array, jax.Array):
        return array
    if array.dtype.kind == "f":
        return as_floats(array) if array.dtype.itemsize >= 8 else array
    wanted = jax.dtypes.canonicalize_dtype(np.int64 if array.itemsize == 8 else array.dtype)
    narrow = array.astype(wanted, copy=False)
    fits = narrow is array or (narrow == array).all()
    return narrow if fits else None  # type: ignore[return-value]


@functools.lru_cache(maxsize=4096)
def _form(recipe: Recipe, types: tuple[Any, ...], over_time: bool) -> Form:
    prepare = each_tick(functools.partial(observe, recipe.metric), over_time)
    return Form.of(jax.eval_shape(prepare, [jax.ShapeDtypeStruct(*each) for each in types]))


@contextlib.contextmanager
def _naming(entry: Entry) -> Iterator[None]:
    """Adds the key to what a metric's `prepare` raises."""
    try:
        yield
    except Exception as error:
        name = type(entry.recipe.metric).__name__
        whose = f"Key {entry.key!r} is {'an' if name[0] in 'AEIO' else 'a'} {name}"
        if type(error) in (TypeError, ValueError):
            raise type(error)(f"{whose}: {error}") from error
        error.add_note(f"{whose}, whose prepare raised this.")
        raise


def _check_shape(entry: Entry, source: str, shape: tuple[int, ...], over_time: bool) -> None:
    kept = entry.recipe.metric.shape
    leading = len(shape) - len(kept)
    if leading < over_time or shape[leading:] != kept:
        wanted = ", ".join(["time"] * over_time + ["..."] + [str(size) for size in kept])
        remedy = _shape_remedy(shape, kept, over_time)
        raise ValueError(
            f"The value of {source!r} has shape {shape}, but {entry.metric!r} expects "
            f"observations shaped [{wanted}]. {remedy}"
        )
    if entry.recipe.protocol.flat and math.prod(shape[:leading]) >= 2**31:
        raise ValueError(
            f"{entry.key!r} got 2^31 observations or more at once, too many for {entry.metric!r} "
            "to take as a flat vector. Feed it in parts."
        )


def _shape_remedy(shape: tuple[int, ...], kept: tuple[int, ...], over_time: bool) -> str:
    if over_time and shape == kept:
        return "Add a leading time axis, or use update for one tick."
    rule = "shape= names the last axes, which are kept apart, and the others are pooled."
    if len(kept) == 1 and kept[0] in shape[over_time:]:
        axis = shape.index(kept[0], over_time)
        return f"{rule} To keep axis {axis} apart, pass jnp.moveaxis(value, {axis}, -1)."
    return f"{rule} Reshape the value, or change its shape=."


def _fitted(
    key: str,
    shape: tuple[int, ...],
    full: tuple[int, ...],
    kept: tuple[int, ...],
    over_time: bool,
    noun: str,
    given: Any,
) -> Array:
    """A mask, weight or count that broadcasts against observations of `shape`.

    It may have the `full` shape of their source, if that is longer.
    """
    ranks = {len(shape) - len(kept), len(shape), len(full), int(over_time)}
    array = align(f"The {noun} of {key!r}", given, full, ranks)
    if noun == "weight":
        return as_floats(array)
    array = as_flags(array) if noun == "mask" else array.astype(np.uint32)
    spanned = tuple(range(len(shape), array.ndim))
    if not spanned:
        return array
    reduce: Any = array.all if noun == "mask" else array.max
    return reduce(axis=spanned)
