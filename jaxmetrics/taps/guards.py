"""Keeps JAX's transformations from changing how often a tap runs.

| Transformation | What it would do | What is done instead |
|---|---|---|
| `grad` of `scan` | move a tap of an unchanging value out of the loop | it takes a carried flag |
| `vmap` of `cond` or `while_loop` | run the body for every lane | it takes the lane's condition |
| `grad` or `remat` of `while_loop` | run the whole loop a second time | that copy is muted |
| linen's `scan` | run its body once more, to check it | that run is not collected |

These must act before the transformation, which is over by the time `collect` has a jaxpr. So they
are registered around JAX's own rules, and leave alone whatever holds no tap.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.core import axes_scan
from jax.extend import core, source_info_util
from jax.extend.core.primitives import cond_p, scan_p, while_p
from jax.interpreters import ad, partial_eval

from jaxmetrics.taps import control_flow, custom_rules, jaxprs
from jaxmetrics.taps.interpreter import Guard, Mute, run, trace
from jaxmetrics.taps.jaxprs import Jaxpr, Params
from jaxmetrics.taps.primitive import (
    GUARDED_BRANCH,
    GUARDED_LOOP,
    Tap,
    collecting,
    refuse,
    tap_p,
    tapped_keys,
)


@functools.cache
def require() -> None:
    """Registers the guards, and raises if this JAX's control flow or derivatives go around them."""
    _register()
    probe = Tap("probe", GUARDED_LOOP.apply)

    def body(*_: Any) -> Any:
        probe.bind([])

    def same(x: Any) -> Any:
        body()
        return x

    forward, reverse = jax.custom_jvp(same), jax.custom_vjp(same)
    forward.defjvp(lambda primals, tangents: (same(same(*primals)), *tangents))
    reverse.defvjp(lambda x: (same(same(x)), None), lambda _, cotangent: (cotangent,))

    def tapping() -> None:
        jax.lax.scan(lambda *_: (body(), None), None, length=2)
        jax.lax.while_loop(lambda _: False, body, None)
        jax.lax.cond(True, body, lambda: None)
        jax.grad(lambda x: forward(reverse(x)))(0.0)

    with jax.disable_jit(False):
        found = [each.params for each, _ in jaxprs.taps_in(trace(tapping)[0])]
    if [params["guards"] for params in found if params["tap"] is probe] != [1, 1, 1, 0, 0]:
        raise RuntimeError(
            "collect cannot count taps in the loops, branches and custom derivatives of JAX "
            f"{jax.__version__} as it is configured. Turn off experimental flags such as jax_scan3 "
            "and jax_custom_vjp3, or upgrade jaxmetrics."
        )


@functools.cache
def _register() -> None:
    """Runs at the first `collect`, so that JAX is as it came in a program that has none."""
    for path in (__file__, custom_rules.__file__):  # so that profiles name the user's line
        source_info_util.register_exclusion(path)
    custom_rules.register()
    _guard_when_bound(scan_p, GUARDED_LOOP, _guarded_scan)
    _guard_when_bound(while_p, GUARDED_LOOP, _guarded_while)
    _guard_when_bound(cond_p, GUARDED_BRANCH, _guarded_cond)
    jvps, remats = ad.primitive_jvps, partial_eval.partial_eval_jaxpr_custom_rules
    jvps[while_p] = functools.partial(_while_jvp, jvps[while_p])
    remats[while_p] = functools.partial(_while_remat, remats[while_p])
    axes_scan.pe = _Uncollected(axes_scan.pe)  # type: ignore[assignment]


def _guard_when_bound(primitive: core.Primitive, mark: Tap, guarded: Callable) -> None:
    bind = primitive.bind_with_trace

    @primitive.def_bind_with_trace
    def bind_guarded(current: Any, operands: Sequence[Any], *rest: Any) -> Any:
        params = rest[-1]
        if collecting.value:
            bodies = list(core.jaxprs_in_params(params))
            with core.set_current_trace(current):
                if not _marked(bodies, mark) and any(map(jaxprs.holds_taps, bodies)):
                    return guarded(params, operands)
        return bind(current, operands, *rest)


def _marked(bodies: Sequence[Jaxpr], mark: Tap) -> bool:
    equations = (equation for body in bodies for equation in body.eqns)
    return any(each.primitive is tap_p and each.params["tap"] is mark for each in equations)


def _guard(mark: Tap, flag: jax.Array) -> Guard:
    mark.bind([flag])
    return Guard(flag)


def _guarded_scan(params: Params, operands: Sequence[Any]) -> Sequence[Any]:
    def run_body(body: Jaxpr, operands: Sequence[Any], last: Guard) -> tuple[list, Guard]:
        guard = _guard(GUARDED_LOOP, last.flag & last.flag)  # a new value, or it is not carried
        return run(body, operands, guard)[0], guard

    return control_flow.scan(params, operands, Guard(jnp.bool_(True)), run_body)[0]


def _guarded_while(params: Params, operands: Sequence[Any]) -> Sequence[Any]:
    guard = functools.partial(_guard, GUARDED_LOOP)
    return control_flow.while_loop(params, operands, Guard(jnp.bool_(True)), guard)[0]


def _guarded_cond(params: Params, operands: Sequence[Any]) -> Sequence[Any]:
    index, *rest = operands

    def branch(number: int, body: Jaxpr) -> list[Any]:
        return run(body, rest, _guard(GUARDED_BRANCH, jnp.equal(index, number)))[0]

    numbered = enumerate(params["branches"])
    return jax.lax.switch(index, [functools.partial(branch, *pair) for pair in numbered])


def _while_jvp(rule: Callable, primals: Sequence, tangents: Sequence, **params: Any) -> Any:
    """The taps stay in a loop without tangents, which JAX has no reason to run again."""
    if not (collecting.value and jaxprs.holds_taps(params["body_jaxpr"])):
        return rule(primals, tangents, **params)

    def muted(jaxpr: Jaxpr) -> Jaxpr:
        return jax.make_jaxpr(lambda *operands: run(jaxpr, operands, Mute())[0])(*jaxpr.in_avals)

    silent = {name: muted(params[name]) for name in ("cond_jaxpr", "body_jaxpr")}
    return while_p.bind(*primals, **params), rule(primals, tangents, **params | silent)[1]


def _while_remat(rule: Callable, policy: Any, unknown: Sequence, at_hand: Any, loop: Any) -> Any:
    """Saves the results of a loop with taps, as JAX does for other effects."""
    if not (keys := tapped_keys(loop.effects)):
        return rule(policy, unknown, at_hand, loop)
    if any(unknown):
        refuse(keys, "from a while_loop over tangents under remat. Tap its result instead.")
    saved = [False] * len(loop.outvars)
    return loop, None, saved, saved, []


class _Uncollected:
    """Stands in for the module with which linen's `scan` makes its trial run."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._module, name)
        if not name.startswith("trace_to_jaxpr"):
            return member

        def uncollected(*args: Any, **kwargs: Any) -> Any:
            with collecting(False):
                return member(*args, **kwargs)

        return uncollected
