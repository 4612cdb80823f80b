"""What a pass is given, and what it gives back."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.exact import Count, Total, Tree, float_dtype

Axes = tuple[int, ...] | None  # None is all of them
_Array = TypeVar("_Array", jax.Array, np.ndarray)

SCALES = 2.0**89, 1.0, 2.0**-89


class Squares(NamedTuple):
    """A sum of squares at each of `SCALES`, of which one is within float32's range.

    There the square of 1e-25 is 0, and that of 1e20 is infinite.
    """

    magnified: jax.Array | Total
    plain: jax.Array | Total
    reduced: jax.Array | Total

    @classmethod
    def of(cls, values: "jax.Array | Squares") -> "Squares":
        """The square of each value."""
        if isinstance(values, Squares):
            return values
        # Without the barrier, XLA may move the scales out of the square.
        scales = lax.optimization_barrier([np.array(scale, values.dtype) for scale in SCALES])
        return cls(*(jnp.square(values * scale) for scale in scales))

    def root(self) -> jax.Array:
        """The norm, from the largest scale at which the sum did not overflow."""
        first, second, third = (
            jnp.sqrt(jnp.asarray(total)) / by for total, by in zip(self, SCALES, strict=True)
        )
        return jnp.where(first < np.inf, first, jnp.where(second < np.inf, second, third))


class Operands(NamedTuple):
    """Arrays of one shape to reduce, sorted by how. Each field is any pytree of them.

    It also holds the functions that make those arrays, and what the arrays reduce to.
    """

    sums: Any = ()  # floats or totals, which give a Total
    counts: Any = ()  # bools, integers or counts, which give a Count
    maxima: Any = ()  # floats that are not NaN
    squares: Any = ()  # floats, which give Squares

    def map(self, **functions: Callable[[Any], Any]) -> "Operands":
        """Applies a function to each operand of the field that it is named for."""

        def mapped(field: str) -> Any:
            whole = Squares if field == "squares" else (Count, Total)
            operands = getattr(self, field)
            return jax.tree.map(functions[field], operands, is_leaf=lambda x: isinstance(x, whole))

        return self._replace(**{field: mapped(field) for field in functions})

    def ready(self) -> "Operands":
        """The operands for a device: without gradients, and with sums in JAX's default float."""
        sums, squares = jax.tree.map(lambda x: x.astype(float_dtype()), (self.sums, self.squares))
        return lax.stop_gradient(self._replace(sums=sums, squares=squares))

    def reduced_as_sums(self, reduce: Callable[["Operands"], "Operands"]) -> "Operands":
        """For a form that has no better way with squares than to sum them at each scale."""
        squares = self.map(squares=Squares.of).squares
        found = reduce(self._replace(sums=(self.sums, squares), squares=()))
        sums, squares = found.sums
        return found._replace(sums=sums, squares=squares)


Elementwise = Callable[[Any], Operands]  # makes the operands from a pytree of arrays of one shape


def is_flags(integers: jax.Array | Count) -> bool:
    return not isinstance(integers, Count) and integers.dtype == bool


def fits_a_word(integers: jax.Array | Count) -> bool:
    """Whether their sum is known to be below 2^32."""
    return is_flags(integers) and math.prod(integers.shape) < 2**32


def opaque(starts: Tree) -> Tree:
    """Keeps XLA from reducing a constant while it compiles, at microseconds an element."""
    # One is enough. With dozens, a GPU's pass would have too many arguments to be fused.
    (*others, last), structure = jax.tree.flatten(starts)
    return jax.tree.unflatten(structure, [*others, lax.optimization_barrier(last)])


def bits_of(floats: _Array) -> _Array:
    return floats.view(np.dtype(f"i{floats.dtype.itemsize}"))


def as_sortable(floats: _Array) -> _Array:
    """Integers that sort as the floats do."""
    return _flip_negatives(bits_of(floats))


def from_sortable(ranks: jax.Array, dtype: np.dtype) -> jax.Array:
    return lax.bitcast_convert_type(_flip_negatives(ranks), dtype)


def _flip_negatives(bits: _Array) -> _Array:
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & np.iinfo(bits.dtype).max)
