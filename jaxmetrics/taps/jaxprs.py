"""What is read from JAX's equations, where its versions differ, and the search for taps."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core, linear_util

from jaxmetrics.taps.primitive import collecting, tap_p, tapped_keys

Jaxpr = Any  # with or without its constants, which newer versions no longer tell apart
Params = Mapping[str, Any]

CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")

_rules_tap: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()
_probing = threading.local()


def opened(jaxpr: Jaxpr) -> tuple[core.Jaxpr, Sequence[Any]]:
    """The equations' own jaxpr, and its constants."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr, getattr(jaxpr, "consts", ())


def bind(equation: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def scan_operands(params: Params, operands: Sequence[Any]) -> tuple[list, list, list]:
    """A scan's constants, first carry and scanned inputs."""
    if "ft_in" in params:
        constants, carried, _ = (len(list(part)) for part in params["ft_in"].unpack())
    else:
        constants, carried = params["num_consts"], params["num_carry"]
    return _cut(operands, constants, carried)


def while_operands(params: Params, operands: Sequence[Any]) -> tuple[list, list, list]:
    """A loop's constants for its condition, those for its body, and its first carry."""
    return _cut(operands, params["cond_nconsts"], params["body_nconsts"])


def manual_axes(params: Params) -> tuple[Any, ...]:
    """The axes that a `shard_map` maps, in the order of its mesh."""
    mapped = params.get("newly_manual_axes", params.get("manual_axes"))
    return tuple(name for name in params["mesh"].axis_names if name in mapped)


def differentiates(trace: Any) -> bool:
    return type(trace).__name__ in ("JVPTrace", "LinearizeTrace")


def rehearse(function: linear_util.WrappedFun, operands: Sequence[Any]) -> None:
    """Calls a function that JAX is not going to, and forgets that it was called."""
    with contextlib.suppress(Exception):  # if it cannot be traced, only its rules ever run
        function.call_wrapped(*operands)
    for store in function.stores:
        if store is not None:
            store.reset()


def keys_in(equation: core.JaxprEqn) -> set[str]:
    """What an equation taps, even if its primitive hides its body's effects."""
    parts: list[Any] = [equation, *core.jaxprs_in_params(equation.params)]
    return tapped_keys(effect for part in parts for effect in part.effects)


def taps_in(jaxpr: Jaxpr, around: tuple = ()) -> Iterator[tuple[core.JaxprEqn, tuple]]:
    """Every tap's equation, at any depth, in the program's order, with the equations around it."""
    for equation in opened(jaxpr)[0].eqns:
        if equation.primitive is tap_p:
            yield equation, around
        elif tapped_keys(equation.effects):
            for inner in core.jaxprs_in_params(equation.params):
                yield from taps_in(inner, (*around, equation))


def holds_taps(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr has a tap, or would have one once it is differentiated."""
    jaxpr = opened(jaxpr)[0]
    if tapped_keys(jaxpr.effects):
        return True
    if jaxpr not in _rules_tap:
        _rules_tap[jaxpr] = any(map(reaches_taps, jaxpr.eqns))
    return _rules_tap[jaxpr]


def reaches_taps(equation: core.JaxprEqn) -> bool:
    """`holds_taps`, for one equation."""
    if any(map(holds_taps, core.jaxprs_in_params(equation.params))):
        return True
    if tapped_keys(equation.effects):
        return True
    return equation.primitive.name in CUSTOM_DERIVATIVES and _derivative_taps(equation)


def _derivative_taps(equation: core.JaxprEqn) -> bool:
    """Whether a custom rule taps. JAX traces rules late, so only a trial can tell."""
    source = opened(equation.params["call_jaxpr"])[0].debug_info.func_src_info or ""
    under_way = vars(_probing).setdefault("sources", set())
    if source in under_way:  # a rule that calls its own function in a loop
        return True

    def both_passes(*operands: Any) -> None:
        results, pull_back = jax.vjp(lambda *operands: bind(equation, operands), *operands)
        pull_back([jax.custom_derivatives.zero_from_primal(x) for x in results])

    under_way.add(source)
    try:
        with collecting(True), equation.ctx.manager:
            trial = jax.make_jaxpr(both_passes)(*(atom.aval for atom in equation.invars))
    except Exception:  # a rule may refuse on purpose; to assume taps costs only time
        return True
    finally:
        under_way.remove(source)
    return bool(tapped_keys(trial.effects))


def _cut(operands: Sequence[Any], first: int, second: int) -> tuple[list, list, list]:
    end = first + second
    return list(operands[:first]), list(operands[first:end]), list(operands[end:])
