"""Along which mesh axes the devices hold different values."""

from collections.abc import Hashable, Sequence

import jax

from jaxmetrics.core.axes import varying_axes


def tracked_axes(axes: Sequence[Hashable]) -> set[Hashable]:
    """The axes for which JAX knows what varies. It does not under `pmap` or `check_vma=False`."""
    found = set()
    # An axis index in the user's program would make its devices count as different.
    jax.make_jaxpr(lambda: found.update(varying_axes([jax.lax.axis_index(x) for x in axes])))()
    return found
