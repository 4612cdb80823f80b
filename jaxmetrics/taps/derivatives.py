"""Carries a visitor through functions with custom derivatives, and keeps their rules.

The state is logged from the function itself, so `grad` around `collect` does not change it. A guard
goes into the rules too, since `grad` inside `collect` runs them in place of the function.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values, zero_from_primal
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxmetrics.taps import jaxprs
from jaxmetrics.taps.control_flow import Results
from jaxmetrics.taps.interpreter import Collector, Mute, Visitor, rule_for, run, visited


@rule_for("custom_jvp_call")
def _custom_jvp(equation: JaxprEqn, operands: Sequence[Any], visitor: Visitor) -> Results:
    def jvp(primals: tuple[list, Visitor], tangents: tuple[list, Visitor]) -> tuple[Any, Any]:
        operands, visitor = primals
        moving = {at: x for at, x in enumerate(tangents[0]) if not isinstance(x, SymbolicZero)}
        function, point = _of_some(equation, operands, list(moving))
        results, changes = visited(
            lambda: jax.jvp(function, (point,), (moving,)), _for_rules(visitor)
        )
        visitor = _after(equation, operands, visitor)
        still = jax.tree.map(lambda x: zero_from_primal(x, symbolic_zeros=True), visitor)
        return (results, visitor), (changes, still)

    call = jax.custom_jvp(_function(equation))
    call.defjvp(jvp, symbolic_zeros=True)
    return call(list(operands), visitor)


@rule_for("custom_vjp_call")
def _custom_vjp(equation: JaxprEqn, operands: Sequence[Any], visitor: Visitor) -> Results:
    def forward(marked: list, visitor: Visitor) -> tuple[Results, Any]:
        moving = [at for at, operand in enumerate(marked) if operand.perturbed]
        operands, visitor = custom_vjp_primal_tree_values((marked, visitor))
        function, point = _of_some(equation, operands, moving)
        results, pull_back = visited(lambda: jax.vjp(function, point), _for_rules(visitor))
        return (results, _after(equation, operands, visitor)), (pull_back, _for_rules(visitor))

    def backward(saved: tuple[Callable, Visitor], cotangents: Results) -> tuple[list, None]:
        pull_back, visitor = saved
        given = [
            ad.zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x for x in cotangents[0]
        ]
        (pulled,) = visited(lambda: pull_back(given), visitor)
        return [pulled.get(at) for at in range(len(equation.invars))], None

    call = jax.custom_vjp(_function(equation))
    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(list(operands), visitor)


def _function(equation: JaxprEqn) -> Callable[[list, Visitor], Results]:
    return lambda operands, visitor: run(equation.params["call_jaxpr"], operands, visitor)


def _of_some(equation: JaxprEqn, operands: list, moving: list[int]) -> tuple[Callable, dict]:
    """The equation as a function of the operands that have tangents, and their values."""

    def function(some: dict[int, Any]) -> list[Any]:
        return jaxprs.bind(equation, [some.get(at, x) for at, x in enumerate(operands)])

    return function, {at: operands[at] for at in moving}


def _for_rules(visitor: Visitor) -> Visitor:
    return Mute() if isinstance(visitor, Collector) else visitor


def _after(equation: JaxprEqn, operands: list, visitor: Visitor) -> Visitor:
    if not isinstance(visitor, Collector):
        return visitor
    return _function(equation)(jax.lax.stop_gradient(operands), visitor)[1]
