"""Makes a function's taps count once a call, whatever its custom derivative does.

`grad` runs the rules in place of the function. They may never call it, call it twice, map it over
other points, or call it again in the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core, linear_util
from jax.extend.core.primitives import custom_jvp_call_p, custom_vjp_call_p

from jaxmetrics.taps import jaxprs
from jaxmetrics.taps.interpreter import Mute, run, trace, visited
from jaxmetrics.taps.jaxprs import Jaxpr
from jaxmetrics.taps.primitive import collecting, tapped_keys

_CHANGING_COUNTS = ("scan", "while", "cond", "shard_map")


def register() -> None:
    # A JVP rule gets the primals and then the tangents; a VJP rule, each primal and then a flag.
    _wrap_rules(custom_jvp_call_p, lambda arguments: arguments[: len(arguments) // 2])
    _wrap_rules(custom_vjp_call_p, lambda arguments: arguments[::2])


def _wrap_rules(primitive: core.Primitive, primals_of: Callable[[Sequence], Sequence]) -> None:
    bind: Callable = primitive.bind_with_trace

    @primitive.def_bind_with_trace
    def bind_wrapped(current: Any, *rest: Any) -> Any:
        if not (collecting.value and jaxprs.differentiates(current)):
            return bind(current, *rest)
        *rest, params = rest  # type: ignore[assignment]
        function, forward, *backward = params["subfuns"]
        own: set[str] = set()  # the function's keys, known once the forward rule has run
        rules = [_forward(forward, function, primals_of, lambda: own)]
        rules += [_backward(rule, lambda: own) for rule in backward]
        return bind(current, *rest, {**params, "subfuns": (function, *rules)})


@linear_util.transformation2
def _forward(rule: Callable, function: Any, primals_of: Callable, own: Callable, *args: Any) -> Any:
    original = trace(lambda: jaxprs.rehearse(function, jax.lax.stop_gradient(primals_of(args))))[0]
    keys = frozenset(tapped_keys(original.effects) - {""})
    if not keys:
        return rule(*args)
    own().update(keys)
    replacement, rebuild = trace(lambda: rule(*args))
    if _places(replacement, keys) == _places(original, keys):  # so the function need not run twice
        return rebuild(core.jaxpr_as_fun(replacement)())
    core.jaxpr_as_fun(original)()  # for its taps alone
    return rebuild(run(replacement, [], Mute(keys))[0])


@linear_util.transformation2
def _backward(rule: Callable, own: Callable, *args: Any) -> Any:
    return visited(lambda: rule(*args), Mute(frozenset(own()))) if own() else rule(*args)


def _places(jaxpr: Jaxpr, keys: frozenset[str]) -> list[tuple]:
    """For each tap of these keys, in order, all that decides how many values it logs."""
    return [
        (
            tap.params["tap"].key,
            tap.params["lanes"],
            [getattr(atom.aval, "shape", None) for atom in tap.invars],
            [
                (each.primitive, each.params.get("length"))
                for each in around
                if each.primitive.name in _CHANGING_COUNTS
            ],
        )
        for tap, around in jaxprs.taps_in(jaxpr)
        if tap.params["tap"].key in keys
    ]
