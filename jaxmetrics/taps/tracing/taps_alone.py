"""Cuts a function's jaxpr down to its taps, so that it can run beside the function's custom rule.

The rule has the function's effects already, so the cut jaxpr must have none. Callbacks are left
out, and `Ref`s are copied.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from jaxmetrics.taps.primitives import refuse, tap_p
from jaxmetrics.taps.tracing import edits, jaxprs, search
from jaxmetrics.taps.tracing.jaxprs import Jaxpr

_HARMLESS = {"Tap", "NamedAxis", "InternalMutableArray", "Read", "Write", "Accum"}

# Stands for the results of an effect. Dead-code elimination shows whether any tap needs them.
_left_out_p = core.Primitive("jaxmetrics_left_out")
_left_out_p.multiple_results = True
_left_out_p.def_abstract_eval(lambda *_, results: results)


@dataclasses.dataclass(frozen=True)
class _WithoutEffects(edits.Edit):
    """Also drops `tap_grad`s, and the taps of other keys than these."""

    keys: frozenset[str] | None

    def enters(self, equation: core.JaxprEqn) -> bool:
        return super().enters(equation) or not all(map(self.keeps, equation.effects))

    def site(self, equation: core.JaxprEqn, tap: Any) -> core.JaxprEqn | None:
        is_wanted = self.keys is None or not self.keys.isdisjoint(tap.keys)
        return equation if is_wanted and equation.primitive is tap_p else edits.dropped(equation)

    def other(self, equation: core.JaxprEqn) -> core.JaxprEqn | None:
        if jaxprs.bodies(equation):
            return equation
        params = {"results": tuple(each.aval for each in equation.outvars)}
        left_out = equation.replace(primitive=_left_out_p, params=params, effects=frozenset())
        return left_out if equation.outvars else None

    def keeps(self, effect: Any) -> bool:
        return type(effect).__name__.removesuffix("Effect") in _HARMLESS


def sliced(jaxpr: Jaxpr, keys: frozenset[str] | None = None) -> Jaxpr:
    """The taps of these keys and what they need, from a jaxpr that has constants but no inputs."""

    def inlined(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if equation.primitive.name in (*search.CUSTOM_RULES, "remat_opt"):
            body = equation.params.get("call_jaxpr", equation.params.get("fwd_jaxpr"))
            return jaxprs.evaluate(body, operands, inlined)
        return jaxprs.bind(equation, operands)

    quiet = edits.edited(jaxpr, _WithoutEffects(keys))
    flat = jaxprs.trace(lambda: jaxprs.evaluate(quiet, [], inlined)[:0])[0]
    live = dce_jaxpr(flat.jaxpr, [])[0]
    # Tracing once more leaves only the constants that are used, in the order of their use.
    return jaxprs.trace(lambda: jaxprs.evaluate(core.ClosedJaxpr(live, flat.consts), []))[0]


def are_same(first: Jaxpr, second: Jaxpr) -> bool:
    """Whether two sliced jaxprs tap the same keys with the same computation of the same values."""

    def is_same(a: Any, b: Any) -> bool:
        are_traced = isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer)
        return a is b or (not are_traced and isinstance(a, np.ndarray) and np.array_equal(a, b))

    def keys(jaxpr: Jaxpr) -> list[list[str]]:
        return [site.tap.keys for site in search.sites(jaxpr)]

    same_program = keys(first) == keys(second) and str(first) == str(second)
    return same_program and all(map(is_same, first.consts, second.consts))


def detached(alone: Jaxpr) -> Jaxpr:
    """The jaxpr with constants that take no part in any derivative, and `Ref`s of its own."""
    if any(each.primitive is _left_out_p for each in jaxprs.all_equations(alone)):
        refuse(
            search.tapped_keys(alone),
            "in a function with a custom derivative, since it depends on a callback that must not "
            "run a second time. Return the value from that function, and tap it in the caller.",
        )

    def copy(value: Any) -> Any:
        if isinstance(jax.typeof(value), jax.ref.AbstractRef):
            return jax.new_ref(jax.lax.stop_gradient(value[...]))
        return jax.lax.stop_gradient(value)

    return core.ClosedJaxpr(alone.jaxpr, list(map(copy, alone.consts)))
