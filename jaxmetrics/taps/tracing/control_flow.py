"""Rebuilds calls, loops and branches with JAX's public functions, to carry a visitor as well."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.sharding import Sharding

from jaxmetrics.taps.tracing import jaxprs
from jaxmetrics.taps.tracing.interpreter import Results, Visitor, rule_for, run
from jaxmetrics.taps.tracing.jaxprs import Jaxpr, Params

RunBody = Callable[[Jaxpr, list[Any], Any], Results]  # `run`, or one that adds a guard

# So that a jitted function is traced and compiled once, however often it is called.
_jitted: weakref.WeakKeyDictionary[Jaxpr, dict[Any, Callable]] = weakref.WeakKeyDictionary()


def is_rebuilt(body: Jaxpr) -> bool:
    """Whether a loop's or branch's body comes from here. Transformations keep a body's source."""
    return __file__.replace("\\", "/") in jaxprs.source_of(body)


@rule_for("closed_call", "core_call", "call", "eval_jaxpr", "remat_opt")
def _call(equation: JaxprEqn, operands: Sequence[Any], visitor: Visitor) -> Results:
    params = equation.params
    return run(params.get("call_jaxpr", params.get("fwd_jaxpr")), operands, visitor)


@rule_for("jit")
def _jit(equation: JaxprEqn, operands: Sequence[Any], visitor: Visitor) -> Results:
    params = equation.params
    names = "name", "in_shardings", "out_shardings", "donated_invars", "compiler_options_kvs"
    options = tuple(params[name] for name in names)
    known = _jitted.setdefault(params["jaxpr"], {})
    if options not in known:
        known[options] = _jit_of(weakref.ref(params["jaxpr"]), *options)
    return known[options](visitor, *operands)


def _jit_of(
    jaxpr: Callable[[], Jaxpr], name: str, ins: tuple, outs: tuple, donated: tuple, options: tuple
) -> Callable[..., Results]:
    def placed(arrays: Sequence[Any], shardings: tuple) -> list[Any]:
        return [
            _constrained(array, sharding) if isinstance(sharding, Sharding) else array
            for array, sharding in zip(arrays, shardings, strict=True)
        ]

    def call(visitor: Visitor, *operands: Any) -> Results:
        results, visitor = run(jaxpr(), placed(operands, ins), visitor)
        return placed(results, outs), visitor

    call.__name__ = name
    positions = [position for position, given in enumerate(donated, 1) if given]
    return jax.jit(call, donate_argnums=positions, compiler_options=dict(options) or None)


def _constrained(array: Any, sharding: Sharding) -> Any:
    if isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes:
        return jax.sharding.reshard(array, sharding)
    return jax.lax.with_sharding_constraint(array, sharding)


@rule_for("remat2")
def _remat(equation: JaxprEqn, operands: Sequence[Any], visitor: Visitor) -> Results:
    params = equation.params
    apart: Any = params["prevent_cse"]
    apart = list(apart) if isinstance(apart, tuple) else apart
    body = functools.partial(run, params["jaxpr"])
    again = jax.checkpoint(body, prevent_cse=apart and (apart, False), policy=params["policy"])
    if not params["differentiated"]:
        return again(list(operands), visitor)

    # This is a backward pass, which must not reuse the forward one. No public call makes that.
    def as_backward(call: JaxprEqn, operands: list[Any]) -> list[Any]:
        if call.primitive is equation.primitive:
            call = call.replace(params=call.params | {"differentiated": True})
        return jaxprs.bind(call, operands)

    jaxpr, shapes = jax.make_jaxpr(lambda: again(list(operands), visitor), return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxprs.evaluate(jaxpr, [], as_backward))


@rule_for("scan")
def _scan(equation: JaxprEqn, operands: Sequence[Any], visitor: Visitor) -> Results:
    return scan(equation.params, operands, visitor, run)


def scan(params: Params, operands: Sequence[Any], visitor: Visitor, run_body: RunBody) -> Results:
    constants, first, inputs = jaxprs.scan_operands(params, operands)
    start, direction = (params["length"] - 1, -1) if params["reverse"] else (0, 1)

    def step(carry: tuple[Any, Visitor], row: list) -> tuple[tuple[Any, Visitor], tuple]:
        results, visitor = run_body(params["jaxpr"], [*constants, *carry[0], *row], carry[1])
        visitor, left = visitor.stepped(direction)
        return (results[: len(first)], visitor), (results[len(first) :], left)

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry = first, visitor.in_loop(start)
    (last, visitor), (outputs, left) = jax.lax.scan(step, carry, inputs, **options)
    return [*last, *outputs], visitor.after_scan(left, params["length"], start)


@rule_for("while")
def _while(equation: JaxprEqn, operands: Sequence[Any], visitor: Visitor) -> Results:
    return while_loop(equation.params, operands, visitor, None)


def while_loop(
    params: Params, operands: Sequence[Any], visitor: Visitor, guard: Callable | None
) -> Results:
    """The loop with its condition moved to the end of the body, where it can change the visitor.

    If there is a `guard`, it makes each iteration's visitor from the condition and the operands.
    """
    for_condition, for_body, first = jaxprs.while_operands(params, operands)

    def tested(values: Sequence[Any], visitor: Visitor) -> tuple[Any, Visitor]:
        (going,), visitor = run(params["cond_jaxpr"], [*for_condition, *values], visitor)
        return going, visitor

    def step(carry: tuple[list, Any, Visitor]) -> tuple[list, Any, Visitor]:
        old, going, visitor = carry
        inner = guard(going, params["body_jaxpr"], [*for_body, *old]) if guard else visitor
        new, inner = run(params["body_jaxpr"], [*for_body, *old], inner)
        if going.ndim:  # under vmap, a lane that has stopped keeps its values
            new = [_where(going, *pair) for pair in zip(new, old, strict=True)]
        going, inner = tested(new, inner)
        return new, going, visitor if guard else inner.stepped(1)[0]

    going, visitor = tested(first, visitor)
    start = first, going, visitor.in_loop(0)
    last, _, visitor = jax.lax.while_loop(lambda carry: carry[1].any(), step, start)
    return last, visitor


def _where(lanes: jax.Array, new: Any, old: Any) -> jax.Array:
    return jnp.where(jnp.expand_dims(lanes, range(lanes.ndim, jnp.ndim(old))), new, old)


@rule_for("cond")
def _cond(equation: JaxprEqn, operands: Sequence[Any], visitor: Visitor) -> Results:
    return cond(equation.params, operands, visitor, [run] * len(equation.params["branches"]))


def cond(params: Params, operands: Sequence[Any], visitor: Any, runs: Sequence[RunBody]) -> Results:
    index, *rest = operands

    def branch(body: Jaxpr, run_body: RunBody) -> Callable[[Visitor], Results]:
        return lambda visitor: run_body(body, rest, visitor)

    branches = list(map(branch, params["branches"], runs))
    if not params.get("branches_platforms"):
        return jax.lax.switch(index, branches, visitor)
    pairs = zip(params["branches_platforms"], branches, strict=True)
    named = {name: branch for names, branch in pairs for name in names or ["default"]}
    return jax.lax.platform_dependent(visitor, **named)
