"""Keeps JAX's transformations from changing how often a tap runs.

| Transformation | What it would do | What is done instead |
|---|---|---|
| `grad` of `scan` | move an unchanging tap out of the loop | the tap takes a carried flag |
| `vmap` of `cond` or `while_loop` | run the body for every lane | the tap takes the condition |
| `grad` or `remat` of `while_loop` | run the whole loop a second time | that copy has no taps |
| linen's `scan` | run its body once more, to check it | that run has no taps |
| `grad` of a custom derivative | run the rules in place of the function | see `custom_rules.py` |
| `grad` of `shard_map` | cut it into several, with other specs | see `placements.py` |
| `vjp` | give its pullback only the scopes of the caller | it keeps its own |

These must act before the transformation, which is over by the time `collect` has a jaxpr. So they
are registered around JAX's own rules. They do nothing outside `collect`, and never run a callback
or a change of a `Ref` more or less often than JAX would.
"""

import functools
import types
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util
from jax.extend.core.primitives import cond_p, scan_p, while_p
from jax.interpreters import partial_eval

from jaxmetrics.taps import scopes
from jaxmetrics.taps.primitives import collecting
from jaxmetrics.taps.tracing import (
    control_flow,
    custom_rules,
    derivatives,  # noqa: F401  # registers its rule
    edits,
    internals,
    jaxprs,
    layers,
    search,
    shard_maps,
)
from jaxmetrics.taps.tracing.interpreter import Guard, Results, refuse_inside, run
from jaxmetrics.taps.tracing.jaxprs import Jaxpr, Params


@functools.cache
def register() -> None:
    """Runs at the first `collect`, so that JAX is as it came in a program that has none."""
    source_info_util.register_exclusion(str(Path(__file__).parents[1]))  # profiles skip our lines
    custom_rules.register()
    shard_maps.register()
    _guard_when_bound(scan_p, _guarded_scan)
    _guard_when_bound(while_p, _guarded_while)
    _guard_when_bound(cond_p, _guarded_cond)
    _replace_when_bound(internals.call_hi_primitive_p, _replaced_hijax)
    for rules, wrapper in (
        (partial_eval.custom_partial_eval_rules, _while_linearized),
        (partial_eval.partial_eval_jaxpr_custom_rules, _while_rematerialized),
    ):
        rules[while_p] = functools.partial(wrapper, rules[while_p])
    internals.axes_scan.pe = _LinenTrial(internals.axes_scan.pe)  # type: ignore[assignment]
    internals.ad.linearize = functools.partial(_linearized_in_scopes, internals.ad.linearize)


def _replace_when_bound(primitive: core.Primitive, replacement: Callable) -> None:
    """Inside `collect`, `replacement` gives the primitive's results, unless it returns None."""
    bind = primitive.bind_with_trace

    @primitive.def_bind_with_trace
    def bind_replaced(current: Any, operands: Sequence[Any], avals: Any, params: Params) -> Any:
        if collecting.value:
            with core.set_current_trace(current):
                if (results := replacement(params, operands)) is not None:
                    return results
        return bind(current, operands, avals, params)


def _guard_when_bound(primitive: core.Primitive, guarded: Callable) -> None:
    def replacement(params: Params, operands: Sequence[Any]) -> Sequence[Any] | None:
        bodies = list(core.jaxprs_in_params(params))
        if any(map(control_flow.is_rebuilt, bodies)) or not any(map(search.may_tap, bodies)):
            return None
        return guarded(params, operands)

    _replace_when_bound(primitive, replacement)


def _guarded_scan(params: Params, operands: Sequence[Any]) -> Sequence[Any]:
    def run_body(body: Jaxpr, operands: list[Any], last: Guard) -> Results:
        guard = Guard(last.flag & last.flag)  # a new value, or JAX would not carry it
        return run(body, operands, guard)[0], guard

    params = layers.with_layers_marked(params)
    return control_flow.scan(params, operands, Guard(jnp.bool_(True)), run_body)[0]


def _guarded_while(params: Params, operands: Sequence[Any]) -> Sequence[Any]:
    return control_flow.while_loop(params, operands, Guard(jnp.bool_(True)), _guard)[0]


def _guarded_cond(params: Params, operands: Sequence[Any]) -> Sequence[Any] | None:
    if params.get("branches_platforms"):  # every lane of a vmap takes the same branch
        return None

    def run_branch(number: int, body: Jaxpr, rest: list[Any], _: None) -> Results:
        return run(body, rest, _guard(jnp.equal(operands[0], number), body, rest))[0], None

    runs = [functools.partial(run_branch, number) for number in range(len(params["branches"]))]
    return control_flow.cond(params, operands, None, runs)[0]


def _guard(condition: jax.Array, body: Jaxpr, operands: Sequence[Any]) -> Guard:
    """The guard of a body that runs on this condition.

    Under `vmap`, equinox's loops run until every lane has finished. They carry each lane's own
    condition, and end each step by selecting the new or the old values with it.
    """
    inputs = dict(zip(jaxprs.opened(body)[0].invars, operands, strict=True))
    for equation in body.eqns:
        if equation.primitive.name == "copy" and _is_among(equation.invars[0], inputs):
            inputs[equation.outvars[0]] = inputs[equation.invars[0]]
    is_bounded = "/equinox/internal/_loop/bounded.py" in jaxprs.source_of(jaxprs.opened(body)[0])
    for equation in reversed(body.eqns):
        selects = equation.primitive.name == ("select_n" if is_bounded else "select_if_vmap")
        if selects and _is_among(equation.invars[0], inputs):
            return Guard(condition & inputs[equation.invars[0]], idles=True)
    return Guard(condition)


def _is_among(atom: Any, variables: Container[core.Var]) -> bool:
    return isinstance(atom, core.Var) and atom in variables  # a literal cannot be hashed


def _while_linearized(rule: Callable, trace: Any, *tracers: Any, **params: Any) -> Any:
    """JAX runs the known part of the loop now, and keeps a copy of the whole loop for later."""
    if not (collecting.value and any(map(search.may_tap, core.jaxprs_in_params(params)))):
        return rule(trace, *tracers, **params)
    # The copy waits until the known part shows which taps it has. Numbers stand for its results.
    positions = list(range(len(params["body_jaxpr"].out_avals)))
    stand_in = types.SimpleNamespace(default_process_primitive=lambda *_: positions)
    known, rebuild = jaxprs.trace(lambda: rule(stand_in, *tracers, **params))
    results = rebuild(jaxprs.evaluate(known, []))
    muted = edits.edited_params(params, edits.Mute(search.tapped_keys(known)))
    copy = trace.default_process_primitive(while_p, tracers, muted)
    return [copy[result] if type(result) is int else result for result in results]


def _while_rematerialized(rule: Callable, *args: Any) -> tuple[Any, ...]:
    known, copy, *rest = rule(*args)
    if known is not None and copy is not None and search.logs(known):
        keys = frozenset(key for site in search.sites_of(known) for key in site.tap.keys)
        copy = edits.edited_equation(copy, edits.Mute(keys))
    return known, copy, *rest


def _replaced_hijax(params: Params, operands: Sequence[Any]) -> Sequence[Any] | None:
    """An established primitive in place of a "hijax" one with taps, which hides its jaxprs."""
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
    function = jax.custom_jvp(primitive.expand)
    function.defjvp(primitive.jvp)
    return jax.tree.leaves(function(*jax.tree.unflatten(primitive.in_tree, operands)))


def _linearized_in_scopes(linearize: Callable, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    primals, zeros, jaxpr, *rest = linearize(*args, **kwargs)
    names = scopes.remembered(source_info_util.current_name_stack())

    def in_scopes(equation: core.JaxprEqn) -> core.JaxprEqn:
        source = equation.source_info
        return equation.replace(source_info=source.replace(name_stack=names + source.name_stack))

    if collecting.value and names.stack:
        jaxpr = jaxprs.with_equations(jaxpr, list(map(in_scopes, jaxpr.eqns)), jaxpr.effects)
    return primals, zeros, jaxpr, *rest


class _LinenTrial:
    """Stands in for the module with which linen's `scan` makes its trial run."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def trace_to_jaxpr_dynamic(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        jaxpr, *rest = self._module.trace_to_jaxpr_dynamic(*args, **kwargs)
        return edits.edited(jaxpr, edits.Mute()) if collecting.value else jaxpr, *rest

    def trace_to_jaxpr_nounits(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Older versions run what does not depend on the loop, and read only those results."""
        trial = functools.partial(self._module.trace_to_jaxpr_nounits, *args, **kwargs)
        if not collecting.value:
            return trial()
        return None, edits.call_edited(lambda: list(map(tuple, trial()[1])), edits.Mute()), None
