"""Exact sums, counts and maxima for each group of an array's elements.

Everything that keeps groups apart ends here: `By`, histograms, quantiles and the task metrics'
tables. Each element has an integer code, and there are three ways to reduce by it:

- Test every element for every group. That costs elements times groups, but it is one kernel with no
  scatter, so it wins for few groups, and on an accelerator for few elements.
- Scatter each element into its group's cell (`scatters`). That costs only the elements.
- On a TPU, which scatters one element at a time, count by a product of one-hot matrices.

`Batch.reduce` has already reduced the axes along which the codes are constant, so a value with a
code for each token arrives here as one partial result for each token.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.exact import Array, Count
from jaxmetrics.core.reductions import scatters
from jaxmetrics.core.reductions.reduction import Operands, is_flags, reduce_all, reduce_in_two_words

_FEW_GROUPS = 4  # a pass for each of this many costs any processor less than a scatter
_FEW_TESTS = 2**22  # an accelerator makes this many in the time that it takes to launch a scatter
_LARGE = 2**14  # elements, above which a TPU must not scatter them all
# With more groups than these, a TPU's tests and products would take longer than its scatter.
_MOST_TESTED_GROUPS = 2**16
_MOST_MULTIPLIED_GROUPS = 2**20


def reduce_groups(operands: Operands, codes: Array, groups: int) -> Operands:
    """Arrays with an element for each code from 0 to `groups - 1`. Other codes are left out."""
    operands = operands.ready()
    codes = in_range(codes, groups)
    if groups <= _FEW_GROUPS:
        return _tested(functools.partial(reduce_all, lambda x: x), operands, codes, groups)
    forms = {"cpu": _on_cpu, "default": _on_gpu}
    if groups * codes.size <= _FEW_TESTS:
        forms["default"] = functools.partial(_tested, reduce_in_two_words)
    elif codes.size > _LARGE and groups <= _MOST_MULTIPLIED_GROUPS:
        forms["tpu"] = _on_tpu
    bound = {name: functools.partial(form, groups=groups) for name, form in forms.items()}
    return lax.platform_dependent(operands, codes, **bound)


def in_range(codes: Array, groups: int) -> Array:
    """The codes as int32, with `groups` in place of those that are out of range."""
    if codes.dtype.itemsize < 4:  # or JAX would wrap `groups` around to compare it
        codes = codes.astype(np.int32)
    return jnp.where((codes >= 0) & (codes < groups), codes.astype(np.int32), groups)


def _tested(
    reduce: Callable[[Operands], Operands], operands: Operands, codes: Array, groups: int
) -> Operands:
    def one_group(code: Array) -> Operands:
        def members(tree: Any, otherwise: float) -> Any:
            return jax.tree.map(
                lambda x: jnp.where(codes == code, x, np.array(otherwise, x.dtype)), tree
            )

        floats, integers, maxima = operands
        return reduce(Operands(members(floats, 0), members(integers, 0), members(maxima, -np.inf)))

    return jax.vmap(one_group)(lax.iota(np.int32, groups))


def _on_cpu(operands: Operands, codes: Array, groups: int) -> Operands:
    cells = scatters.Cells(codes, groups)
    return Operands(
        [cells.total_in_float64(x) for x in operands.floats],
        [cells.count(x, sparing_memory=True) for x in operands.integers],
        [cells.maximum(x) for x in operands.maxima],
    )


def _on_gpu(operands: Operands, codes: Array, groups: int) -> Operands:
    cells = scatters.Cells.with_copies(codes, groups)
    return Operands(
        [cells.total_in_fixed_point(x) for x in operands.floats],
        [cells.count(x) for x in operands.integers],
        [cells.maximum(x) for x in operands.maxima],
    )


def _on_tpu(operands: Operands, codes: Array, groups: int) -> Operands:
    found = operands._replace(integers=[x for x in operands.integers if not is_flags(x)])
    if any(found):
        others = functools.partial(_tested, reduce_in_two_words)
        found = (others if groups <= _MOST_TESTED_GROUPS else _on_gpu)(found, codes, groups)
    sums = iter(found.integers)
    counts = [
        _multiplied(x, codes, groups) if is_flags(x) else next(sums) for x in operands.integers
    ]
    return found._replace(integers=counts)


def _multiplied(flags: Array, codes: Array, groups: int) -> Count:
    """Counts by code. With the groups laid out in a grid, that is one-hot rows times columns."""
    bits = (groups - 1).bit_length() // 2
    height, width = math.ceil(groups / 2**bits), 2**bits

    def count(codes: Array) -> Array:
        rows = jax.nn.one_hot(codes >> bits, height, dtype=np.int8)
        columns = jax.nn.one_hot(codes & (width - 1), width, dtype=np.int8)
        axes = tuple(range(codes.ndim))
        grid = lax.dot_general(
            rows, columns, ((axes, axes), ((), ())), preferred_element_type=np.int32
        )
        return grid.reshape(-1)[:groups]

    return scatters.counted_in_parts(count, jnp.where(flags, codes, groups), groups)
