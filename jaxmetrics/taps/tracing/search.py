"""Finds the taps of a jaxpr, and the equations that may gain some when they are differentiated.

JAX traces the rules of a custom derivative only when it needs them, and to trace them sooner would
run the user's Python once more. So any rule that is not JAX's own is assumed to tap.
"""

import re
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend import core

from jaxmetrics.taps import scopes
from jaxmetrics.taps.primitives import TAP_EFFECT, Role, tap_grad_p, tap_p
from jaxmetrics.taps.tracing import jaxprs
from jaxmetrics.taps.tracing.jaxprs import Jaxpr

# For each primitive with a custom derivative, the parameter that holds its first rule.
CUSTOM_RULES = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "fwd_jaxpr_thunk"}

_JAX_MATHEMATICS = re.compile(r"/jax/_src/(nn|numpy|scipy|lax)/\w+\.py:")

_may_tap: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()


class Site(NamedTuple):
    """A tap's equation, its `Tap` under its scopes, and the equations around it."""

    equation: core.JaxprEqn
    tap: Any
    around: tuple[core.JaxprEqn, ...]


def sites(jaxpr: Jaxpr, prefix: str = "", around: tuple = ()) -> Iterator[Site]:
    """Every `tap` and `tap_grad`, at any depth, in the program's order."""
    for equation in filter(may_reach_taps, jaxpr.eqns):
        yield from sites_of(equation, prefix, around)


def sites_of(equation: core.JaxprEqn, prefix: str = "", around: tuple = ()) -> Iterator[Site]:
    prefix = scopes.prefix_of(equation.source_info.name_stack, prefix)
    if is_site(equation):
        yield Site(equation, equation.params["tap"].under(prefix), around)
    for body in jaxprs.bodies(equation):
        yield from sites(body, prefix, (*around, equation))


def logging_sites(jaxpr: Jaxpr, prefix: str = "") -> list[Site]:
    """The sites that log. A `tap_grad` does not, but its transpose leaves one that does."""
    return [site for site in sites(jaxpr, prefix) if site.equation.primitive is tap_p]


def tapped_keys(jaxpr: Jaxpr, prefix: str = "") -> frozenset[str]:
    return frozenset(key for site in logging_sites(jaxpr, prefix) for key in site.tap.keys)


def is_site(equation: core.JaxprEqn) -> bool:
    if equation.primitive is tap_grad_p:
        return equation.params["role"] in (Role.VALUE, Role.TANGENT)
    return equation.primitive is tap_p


def logs(equation: core.JaxprEqn) -> bool:
    """Whether an equation is or holds a `tap_p`, even if its primitive hides its body's effects."""
    parts: list[Any] = [equation, *jaxprs.bodies(equation)]
    return any(TAP_EFFECT in part.effects for part in parts)


def may_tap(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr has a tap, or might have one once it is differentiated."""
    jaxpr = jaxprs.opened(jaxpr)[0]
    if jaxpr not in _may_tap:
        _may_tap[jaxpr] = any(map(may_reach_taps, jaxpr.eqns))
    return _may_tap[jaxpr]


def may_reach_taps(equation: core.JaxprEqn) -> bool:
    """`may_tap`, for one equation."""
    rule = CUSTOM_RULES.get(equation.primitive.name)
    if is_site(equation) or (rule and not is_jax_mathematics(equation.params[rule])):
        return True
    return any(map(may_tap, core.jaxprs_in_params(equation.params)))


def is_jax_mathematics(function: Any) -> bool:
    """Whether a function or rule is one such as `jax.nn.softmax`'s, which calls no user's code."""
    return bool(_JAX_MATHEMATICS.search(jaxprs.source_of(function)))
