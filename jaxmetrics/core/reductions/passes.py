"""Hands each reduction to the form that suits its size and its back end."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.exact import Array, Count, Total, namespace
from jaxmetrics.core.reductions import cpu, gpu, tpu
from jaxmetrics.core.reductions.operands import Axes, Elementwise, Operands, Squares
from jaxmetrics.core.reductions.scatters import tested

_FEW = 8  # elements, for which two words cost less than converting to 64 bits and back
FEW_GROUPS = 4  # a pass for each of this many costs any processor less than a scatter
_FEW_TESTS = 2**22  # an accelerator makes this many in the time that it takes to launch a scatter


def exact_sum(values: Array | Count) -> Any:
    """The sum of an array of any shape: a `Total` of floats, or a `Count` of bools and integers.

    >>> int(jm.protocol.exact_sum(jnp.full(5, 2**30)).exact())
    5368709120
    """
    if isinstance(values, Count) or values.dtype.kind in "biu":
        return reduce_elementwise(lambda x: Operands(counts=x), values).counts
    return reduce_elementwise(lambda x: Operands(sums=x), values).sums


def reduce_elementwise(
    elementwise: Elementwise, arrays: Any, axes: Axes = None, for_gpu: Elementwise | None = None
) -> Operands:
    """Reduces the operands that a function makes of some arrays of one shape.

    `for_gpu` may give the same operands by steps that a GPU's compiler fuses better.
    """
    leaves = jax.tree.leaves(arrays)
    if namespace(*leaves) is np:
        return elementwise(arrays).reduced_as_sums(functools.partial(_on_host, axes=axes))
    if leaves[0].size == 1 and axes is None:
        only = elementwise(jax.tree.map(jnp.squeeze, arrays)).ready()
        return only.map(sums=Total.of, counts=Count.of, squares=Squares.of)
    if leaves[0].size <= _FEW:
        return tpu.reduce_elementwise(elementwise, arrays, axes)
    on_cpu = functools.partial(cpu.reduce_elementwise, elementwise, axes=axes)
    on_gpu = functools.partial(gpu.reduce_elementwise, for_gpu or elementwise, axes=axes)
    elsewhere = functools.partial(tpu.reduce_elementwise, elementwise, axes=axes)
    return lax.platform_dependent(arrays, cpu=on_cpu, cuda=on_gpu, rocm=on_gpu, default=elsewhere)


def _on_host(operands: Operands, axes: Axes) -> Operands:
    return operands.map(
        sums=lambda x: Total.of(np.sum(x, axes)),  # NumPy adds pairwise, in float64
        counts=lambda x: Count.of(np.sum(x.exact() if isinstance(x, Count) else x, axes, np.int64)),
        maxima=lambda x: np.max(x, axes),
    )


def reduce_groups(operands: Operands, codes: Array, groups: int) -> Operands:
    """Arrays with an element for each code from 0 to `groups - 1`. Other codes are left out.

    Everything that keeps groups apart ends here: `By`, histograms, quantiles and the task metrics'
    tables.
    """
    codes = in_range(codes, groups)
    forms = {"cpu": cpu.reduce_groups, "cuda": gpu.reduce_groups, "default": tpu.reduce_groups}
    if groups * codes.size <= _FEW_TESTS:
        forms["cuda"] = functools.partial(tested, gpu.reduce_elementwise)
        forms["default"] = functools.partial(tested, tpu.reduce_elementwise)
    bound = {name: functools.partial(form, groups=groups) for name, form in forms.items()}

    def reduce(operands: Operands) -> Operands:
        if groups <= FEW_GROUPS:
            return tested(reduce_elementwise, operands, codes, groups)
        return lax.platform_dependent(operands, codes, rocm=bound["cuda"], **bound)

    return operands.ready().reduced_as_sums(reduce)


def in_range(codes: Array, groups: int) -> jax.Array:
    """The codes as int32, with `groups` in place of those that are out of range."""
    if codes.dtype.itemsize < 4:  # or JAX would wrap `groups` around to compare it
        codes = codes.astype(np.int32)
    return jnp.where((codes >= 0) & (codes < groups), codes.astype(np.int32), groups)
