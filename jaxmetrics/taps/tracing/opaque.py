"""Taps inside JAX's "hijax" primitives, which hide their jaxprs in an object.

No visitor or edit can get into one. So when one with taps is bound, it is replaced by an
established primitive that computes the same, or else it is refused.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jaxmetrics.taps.tracing import jaxprs, search
from jaxmetrics.taps.tracing.interpreter import refuse_inside
from jaxmetrics.taps.tracing.jaxprs import Params


def replacement(params: Params, operands: Sequence[Any]) -> Sequence[Any] | None:
    """The results of the primitive's replacement, or None if it needs none."""
    primitive = params["_prim"]
    name = type(primitive).__name__
    # A function that was decorated while `jax_remat3` was on stays so inside `collect`.
    if name == "RematTraced" and search.may_tap(primitive.jaxpr):
        body = functools.partial(jaxprs.evaluate, primitive.jaxpr)
        return jax.checkpoint(body, policy=primitive.policy)(operands)
    held = (getattr(each, "jaxpr", each) for each in primitive.params.values())
    sites = [site for body in filter(jaxprs.is_jaxpr, held) for site in search.sites(body)]
    if not sites:
        return None
    if name != "CustomRoot":
        refuse_inside(f"JAX's {name}", [key for site in sites for key in site.tap.keys])
    return _as_custom_jvp(primitive, operands)


def _as_custom_jvp(primitive: Any, operands: Sequence[Any]) -> Sequence[Any]:
    function = jax.custom_jvp(primitive.expand)
    function.defjvp(primitive.jvp)
    return jax.tree.leaves(function(*jax.tree.unflatten(primitive.in_tree, operands)))
