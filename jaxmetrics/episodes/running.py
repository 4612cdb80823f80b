"""The running total, mean or extreme of one field over an episode.

The state at the start of an episode is all zeros, so that one `where` can clear any of them. `how`
is `"sum"` or one of an info field's suffixes.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxmetrics.core.exact import Array, Total, float_dtype, select


class Running(NamedTuple):
    value: Total | Array
    steps: Array  # for a mean, the number of finite steps; otherwise whether there was one

    @classmethod
    def zero(cls, how: str, shape: tuple[int, ...]) -> "Running":
        def floats() -> Array:
            return jnp.zeros(shape, float_dtype())

        value = Total(floats(), floats()) if how in ("sum", "step") else floats()
        return cls(value, jnp.zeros(shape, jnp.uint32 if how == "step" else bool))

    @classmethod
    def of(cls, how: str, value: Array, counts: Array) -> "Running":
        """The aggregate of one step, which has `value` where `counts` holds."""
        value = jnp.where(counts, (value != 0).astype(value.dtype) if how == "any" else value, 0)
        steps = counts.astype(jnp.uint32) if how == "step" else counts
        return cls(Total.of(value) if how in ("sum", "step") else value, steps)

    def then(self, how: str, later: "Running") -> "Running":
        """The aggregate of these steps and the later ones."""
        steps = self.steps + later.steps if how == "step" else self.steps | later.steps
        if isinstance(self.value, Total) or isinstance(later.value, Total):
            return Running(self.value + later.value, steps)
        value = later.value
        if how != "last":
            extreme = jnp.minimum if how == "min" else jnp.maximum
            value = jnp.where(self.steps, extreme(self.value, value), value)
        return Running(select(later.steps, value, self.value), steps)

    def result(self, how: str) -> tuple[Array, Array]:
        """The aggregate, and whether it has had a finite step."""
        value = self.value.high if isinstance(self.value, Total) else self.value
        if how == "step":
            return value / jnp.maximum(self.steps, 1).astype(value.dtype), self.steps > 0
        return value, self.steps
