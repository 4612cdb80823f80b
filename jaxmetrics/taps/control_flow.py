"""Rebuilds calls, loops and branches with JAX's public functions, to carry a visitor as well."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec, Sharding

from jaxmetrics.taps import jaxprs
from jaxmetrics.taps.interpreter import Collector, Visitor, rule_for, run
from jaxmetrics.taps.jaxprs import Jaxpr, Params

Results = tuple[Sequence[Any], Visitor]

# So that a jitted function is traced and compiled once, however often it is called.
_jitted: weakref.WeakKeyDictionary[Jaxpr, dict[Any, Callable]] = weakref.WeakKeyDictionary()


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
    apart = params["prevent_cse"]
    apart = any(apart) if isinstance(apart, tuple) else apart
    if params["differentiated"]:  # the backward pass, which must not reuse the forward one
        operands = jax.lax.optimization_barrier(operands) if apart else operands
        return run(params["jaxpr"], operands, visitor)
    body = functools.partial(run, params["jaxpr"])
    return jax.checkpoint(body, prevent_cse=apart, policy=params["policy"])(operands, visitor)


@rule_for("scan")
def _scan(equation: JaxprEqn, operands: Sequence[Any], visitor: Visitor) -> Results:
    return scan(equation.params, operands, visitor, run)


def scan(params: Params, operands: Sequence[Any], visitor: Visitor, run_body: Callable) -> Results:
    constants, first, inputs = jaxprs.scan_operands(params, operands)

    def step(carry: tuple[list, Visitor], row: list) -> tuple[tuple[list, Visitor], list]:
        results, visitor = run_body(params["jaxpr"], [*constants, *carry[0], *row], carry[1])
        return (results[: len(first)], visitor), results[len(first) :]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    (last, visitor), outputs = jax.lax.scan(step, (first, visitor), inputs, **options)
    return [*last, *outputs], visitor


@rule_for("while")
def _while(equation: JaxprEqn, operands: Sequence[Any], visitor: Visitor) -> Results:
    return while_loop(equation.params, operands, visitor, None)


def while_loop(
    params: Params, operands: Sequence[Any], visitor: Visitor, guard: Callable | None
) -> Results:
    """The loop with its condition moved to the end of the body, where it can change the visitor.

    If there is a `guard`, it makes a visitor for each iteration from the condition.
    """
    for_condition, for_body, first = jaxprs.while_operands(params, operands)

    def tested(values: Sequence[Any], visitor: Visitor) -> tuple[Any, Visitor]:
        (going,), visitor = run(params["cond_jaxpr"], [*for_condition, *values], visitor)
        return going, visitor

    def step(carry: tuple[list, Any, Visitor]) -> tuple[list, Any, Visitor]:
        old, going, visitor = carry
        inner = guard(going) if guard else visitor
        new, inner = run(params["body_jaxpr"], [*for_body, *old], inner)
        if going.ndim:  # under vmap, a lane that has stopped keeps its values
            new = [_where(going, *pair) for pair in zip(new, old, strict=True)]
        going, inner = tested(new, inner)
        return new, going, visitor if guard else inner

    start = first, *tested(first, visitor)
    last, _, visitor = jax.lax.while_loop(lambda carry: carry[1].any(), step, start)
    return last, visitor


def _where(lanes: jax.Array, new: Any, old: Any) -> jax.Array:
    return jnp.where(jnp.expand_dims(lanes, range(lanes.ndim, jnp.ndim(old))), new, old)


@rule_for("cond")
def _cond(equation: JaxprEqn, operands: Sequence[Any], visitor: Visitor) -> Results:
    index, *rest = operands
    branches = [functools.partial(run, branch, rest) for branch in equation.params["branches"]]
    return jax.lax.switch(index, branches, visitor)


@rule_for("shard_map")
def _shard_map(equation: JaxprEqn, operands: Sequence[Any], visitor: Visitor) -> Results:
    """Each device logs to its part of the split state, and the parts are combined afterward."""
    params = equation.params
    axes = jaxprs.manual_axes(params)

    def on_device(operands: Sequence[Any], visitor: Visitor) -> Results:
        if not isinstance(visitor, Collector):
            return run(params["jaxpr"], operands, visitor)[0], None
        parts, mine = visitor.metrics.split(jax.lax.axis_size(axes)), jax.lax.axis_index(axes)
        part = Collector(jax.tree.map(lambda array: array[mine], parts))
        results, part = run(params["jaxpr"], operands, part)
        return results, jax.tree.map(lambda array: array[None], part.metrics)

    results, parts = jax.shard_map(
        on_device,
        mesh=params["mesh"],
        in_specs=(list(params["in_specs"]), PartitionSpec()),
        out_specs=(list(params["out_specs"]), PartitionSpec(axes)),
        axis_names=set(axes),
        check_vma=params["check_vma"],
    )(list(operands), visitor)
    return results, visitor if parts is None else Collector(parts.combine())
