"""Exact reductions of arrays of any size and sharding, in as few passes as the compiler allows.

A float32 sum of millions of values loses digits, and a 32-bit count overflows. Accelerators
therefore add in two words (see `exact`), and CPUs in 64 bits.

Nothing here flattens a sharded array or stores a copy of it. Each pass is one `lax.reduce` of
several operands, because XLA fuses into such a reduction whatever computes its operands. Ahead of a
plain `sum` it would write them to memory. For reductions by group, read `grouping` next.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.axes import most_shards
from jaxmetrics.core.exact import Array, Count, Total, float_dtype, namespace

_FEW = 64  # elements, for which no processor needs a form of its own
_QUICKLY_FOLDED = 2**12
_ONE_THREAD = 2**17  # elements, which are too few to share out
_CPU_OPERANDS = 12  # with more in one pass, XLA stores the arrays that they share
_CPU_ROWS = 64  # partial results, which the CPU's threads share out

Axes = tuple[int, ...] | None  # None is all of them


class Operands(NamedTuple):
    """Arrays of one shape to reduce, or what they reduce to."""

    floats: Sequence[Any] = ()  # floats or totals, summed to a Total
    integers: Sequence[Any] = ()  # bools, integers or counts, summed to a Count
    maxima: Sequence[Any] = ()  # floats that are not NaN

    def ready(self) -> "Operands":
        """The operands for a device: without gradients, and with sums in JAX's default float."""
        floats = jax.tree.map(lambda x: x.astype(float_dtype()), list(self.floats))
        return lax.stop_gradient(self._replace(floats=floats))


def exact_sum(values: Array | Count) -> Any:
    """The sum of an array of any shape: a `Total` of floats, or a `Count` of bools and integers.

    >>> int(jm.protocol.exact_sum(jnp.full(5, 2**30)).exact())
    5368709120
    """
    if isinstance(values, Count) or values.dtype.kind in "biu":
        return reduce_all(lambda x: Operands(integers=[x]), values).integers[0]
    return reduce_all(lambda x: Operands(floats=[x]), values).floats[0]


def reduce_all(elementwise: Callable[[Any], Operands], arrays: Any, axes: Axes = None) -> Operands:
    """Reduces the operands that a function makes of some arrays of one shape."""
    leaves = jax.tree.leaves(arrays)
    if namespace(*leaves) is np:
        return _on_host(elementwise(arrays), axes)

    def anywhere(arrays: Any) -> Operands:
        return reduce_in_two_words(elementwise(arrays).ready(), axes)

    def on_cpu(arrays: Any) -> Operands:
        if axes is None:
            arrays = jax.tree.map(functools.partial(_in_rows, devices=most_shards(arrays)), arrays)
        return _on_cpu(elementwise(arrays).ready(), axes)

    if leaves[0].size == 1 and axes is None:
        only = elementwise(jax.tree.map(jnp.squeeze, arrays)).ready()
        return _two_words_each(only, narrow_flags=False)
    if leaves[0].size <= _FEW:
        return anywhere(arrays)
    return lax.platform_dependent(arrays, cpu=on_cpu, default=anywhere)


def _on_host(operands: Operands, axes: Axes) -> Operands:
    integers = (x.exact() if isinstance(x, Count) else x for x in operands.integers)
    return Operands(
        [Total.of(np.sum(x, axes)) for x in operands.floats],  # NumPy adds pairwise, in float64
        [Count.of(np.sum(x, axes, np.int64)) for x in integers],
        [np.max(x, axes) for x in operands.maxima],
    )


def is_flags(x: Array | Count) -> bool:
    return not isinstance(x, Count) and x.dtype == bool


def _fits_a_word(x: Array | Count) -> bool:
    return is_flags(x) and math.prod(x.shape) < 2**32


def _two_words_each(operands: Operands, narrow_flags: bool) -> Operands:
    return Operands(
        [x if isinstance(x, Total) else Total.of(x) for x in operands.floats],
        [
            x.astype(np.uint32) if narrow_flags and _fits_a_word(x) else Count.of(x)
            for x in operands.integers
        ],
        list(operands.maxima),
    )


def reduce_in_two_words(operands: Operands, axes: Axes = None) -> Operands:
    """One pass in two-word arithmetic, which is right in whatever order the compiler adds."""

    def combine(a: Operands, b: Operands) -> Operands:
        return Operands(
            [x + y for x, y in zip(a.floats, b.floats, strict=True)],
            [x + y for x, y in zip(a.integers, b.integers, strict=True)],
            [lax.max(x, y) for x, y in zip(a.maxima, b.maxima, strict=True)],
        )

    wide = _two_words_each(operands, narrow_flags=True)
    start = jax.tree.map(lambda x: np.zeros((), x.dtype), wide)
    start = start._replace(maxima=[np.array(-np.inf, x.dtype) for x in wide.maxima])
    first = jax.tree.leaves(wide)[0]
    reduced = lax.reduce(wide, _opaque(start, first), combine, axes or tuple(range(first.ndim)))
    return reduced._replace(integers=[Count.of(x) for x in reduced.integers])


def _on_cpu(operands: Operands, axes: Axes) -> Operands:
    """Sums in 64 bits, which a CPU has even where JAX's x64 mode is off.

    Its compiler vectorizes a reduction only if that has at most one float operation. So each float
    sum gets a pass, and maxima are taken of integers that sort as the floats do.
    """
    dtype = float_dtype()
    with jax.enable_x64(True):
        sums = [as_float64(x) for x in operands.floats]
        counts = [
            x.astype(np.uint32) if _fits_a_word(x) else as_int64(x) for x in operands.integers
        ]
        ranks = [as_sortable(x) for x in operands.maxima]
        first = [(x, lax.add) for x in (*sums[-1:], *counts)] + [(x, lax.max) for x in ranks]
        passes = [[(x, lax.add)] for x in sums[:-1]]
        passes += [first[at : at + _CPU_OPERANDS] for at in range(0, len(first), _CPU_OPERANDS)]
        found = iter([result for each in passes for result in _cpu_pass(each, axes)])
        return Operands(
            [in_two_words(next(found), dtype) for _ in sums],
            [Count.of(next(found)) for _ in counts],
            [from_sortable(next(found), x.dtype) for x in operands.maxima],
        )


def _cpu_pass(operands: list[tuple[Array, Callable[..., Array]]], axes: Axes) -> list[Array]:
    # XLA would make a plain reduction of one with a single live result, so zeros go along.
    arrays, steps = zip(*operands, (jnp.zeros_like(operands[0][0], np.int32), lax.add), strict=True)
    start = tuple(
        np.array(0 if step is lax.add else np.iinfo(x.dtype).min, x.dtype)
        for x, step in zip(arrays, steps, strict=True)
    )

    def combine(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(step(x, y) for step, x, y in zip(steps, a, b, strict=True))

    def reduced(arrays: tuple[Array, ...], axes: Sequence[int]) -> tuple[Array, ...]:
        return lax.reduce(arrays, _opaque(start, arrays[0]), combine, tuple(axes))

    if axes is None and arrays[0].size > _ONE_THREAD:
        arrays = reduced(arrays, range(1, arrays[0].ndim))
    first, *others, zero = reduced(arrays, axes or range(arrays[0].ndim))
    return [first + zero.astype(first.dtype), *others]


def _opaque(start: Any, operand: Array) -> Any:
    """Keeps XLA from reducing a constant while it compiles, at microseconds an element."""
    if operand.size <= _QUICKLY_FOLDED:
        return start
    # One is enough. With dozens, a GPU's pass would have too many arguments to be fused.
    (*others, last), structure = jax.tree.flatten(start)
    return jax.tree.unflatten(structure, [*others, lax.optimization_barrier(last)])


def _in_rows(array: Array, devices: int) -> Array:
    """The array with a short first axis, in a way that cuts through no device's shard."""
    if array.size <= _ONE_THREAD:
        return array
    if devices == 1:
        return array.reshape(math.gcd(array.size, _CPU_ROWS), -1)
    length, *rest = (size for size in array.shape if size > 1)
    rows = math.gcd(length, math.lcm(devices, _CPU_ROWS))
    return array.reshape(rows, length // rows, *rest)


def as_int64(x: Array | Count) -> Array:
    """Needs `jax.enable_x64`."""
    if isinstance(x, Count):
        return x.high.astype(np.int64) << 32 | x.low.astype(np.int64)
    return x.astype(np.int64)


def as_float64(x: Array | Total) -> Array:
    """Needs `jax.enable_x64`."""
    if isinstance(x, Total):
        return x.high.astype(np.float64) + x.low.astype(np.float64)
    return x.astype(np.float64)


def in_two_words(total: Array, dtype: np.dtype) -> Total:
    """A float64 sum as a `Total`. One that overflowed both ways is infinite, not NaN."""
    high = total.astype(dtype)
    low = (total - high.astype(total.dtype)).astype(dtype)
    high = lax.select(high == high, high, lax.full_like(high, np.inf))
    return Total(high, lax.select(lax.is_finite(high), low, lax.full_like(low, 0)))


def bits_of(x: Array) -> Array:
    return x.view(np.dtype(f"i{x.dtype.itemsize}"))


def as_sortable(floats: Array) -> Array:
    """Integers that sort as the floats do."""
    return _flip_negatives(bits_of(floats))


def from_sortable(ranks: Array, dtype: np.dtype) -> Array:
    return lax.bitcast_convert_type(_flip_negatives(ranks), dtype)


def _flip_negatives(bits: Array) -> Array:
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & np.iinfo(bits.dtype).max)
