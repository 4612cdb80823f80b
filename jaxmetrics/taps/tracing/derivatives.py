"""Carries a visitor through a function with a custom derivative, and keeps its rules.

The call is bound again with the visitor's arrays as more operands. A `Guard` goes into the rules
too, since a `grad` inside `collect` runs them in place of the function. The `Collector` only meets
rules under a `grad` around `collect`, and then logs from the function's own taps. It is also a
result of the call.

The rules here are flat: JAX has already turned the user's pytrees into lists of arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import zero_from_primal
from jax.extend import linear_util
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxmetrics.taps.tracing import jaxprs, taps_alone
from jaxmetrics.taps.tracing.interpreter import Guard, Results, Visitor, rule_for, run


class _Call:
    """One call's function and rules, for operands that are followed by a visitor's arrays."""

    def __init__(self, equation: JaxprEqn, visitor: Visitor) -> None:
        self.params = equation.primitive.get_bind_params(equation.params)
        self._body = equation.params["call_jaxpr"]
        self._inputs, self._outputs = len(equation.invars), len(equation.outvars)
        self._structure: Any
        arrays, self._structure = jax.tree.flatten(visitor)
        self._zeros = [ad.Zero(jax.typeof(array).to_ct_aval()) for array in arrays]
        self._guards = isinstance(visitor, Guard)

    def function(self, *args: Any) -> list[Any]:
        results, visitor = run(self._body, *self._apart(args))
        return results if self._guards else [*results, *jax.tree.leaves(visitor)]

    def jvp(self, *args: Any) -> list[Any]:
        primals, tangents = args[: len(args) // 2], args[len(args) // 2 :]
        outputs, state = self._first_rule(primals, [*self._own(primals), *self._own(tangents)])
        still = [zero_from_primal(array, self.params["symbolic_zeros"]) for array in state]
        return [*outputs[: self._outputs], *state, *outputs[self._outputs :], *still]

    def forward(self, *args: Any) -> list[Any]:
        """Each operand is followed by whether it is perturbed. The residuals are returned first."""
        outputs, state = self._first_rule(args[::2], args[: 2 * self._inputs])
        return [*outputs, *state]

    def out_trees(self) -> tuple[Any, Any, list[int | None]]:
        """Saves a guard for the backward rule, as one more residual that is an operand."""
        results, residuals, from_operands = self.params["out_trees"]()
        saved = range(self._inputs, self._inputs + self._guards)
        residuals = jax.tree.structure([0] * (residuals.num_leaves + len(saved)))
        return results, residuals, [*from_operands, *saved]

    def backward(self, *args: Any) -> Any:
        rule = self.params["subfuns"][2].call_wrapped
        if self._guards:
            at = len(args) - self._outputs - 1
            guard = self._structure.unflatten([args[at]])
            returned = _guarded(lambda: rule(*args[:at], *args[at + 1 :]), guard)
        else:
            returned = rule(*args[: -len(self._zeros)])
        return jaxprs.with_more_cotangents(returned, self._zeros)

    def _first_rule(self, primals: Sequence[Any], args: Sequence[Any]) -> tuple[list, list]:
        """The rule's outputs, and the arrays of the `Collector` after the function's taps."""
        rule = self.params["subfuns"][1].call_wrapped
        operands, visitor = self._apart(primals)
        if self._guards:
            return _guarded(lambda: rule(*args), visitor), []
        alone = taps_alone.sliced(jaxprs.trace(lambda: jaxprs.evaluate(self._body, operands))[0])
        visitor = run(taps_alone.detached(alone), [], visitor)[1]
        return rule(*args), jax.tree.leaves(visitor)

    def _own(self, args: Sequence[Any]) -> Sequence[Any]:
        return args[: self._inputs]

    def _apart(self, args: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        return self._own(args), self._structure.unflatten(args[self._inputs :])


def _guarded(rule: Callable[[], Any], guard: Guard) -> Any:
    jaxpr, rebuild = jaxprs.trace(rule)
    return rebuild(run(jaxpr, [], guard)[0])


@rule_for("custom_jvp_call", "custom_vjp_call")
def _custom_call(equation: JaxprEqn, operands: Sequence[Any], visitor: Visitor) -> Results:
    call, (arrays, structure) = _Call(equation, visitor), jax.tree.flatten(visitor)
    params = dict(call.params)
    functions: list[Callable] = [call.function, call.jvp]
    if "out_trees" in params:
        functions, params["out_trees"] = (
            [call.function, call.forward, call.backward],
            call.out_trees,
        )
    params["subfuns"] = tuple(
        linear_util.wrap_init(new, debug_info=old.debug_info.with_unknown_names())
        for new, old in zip(functions, params["subfuns"], strict=True)
    )
    outputs = equation.primitive.bind(*operands, *arrays, **params)
    results, state = outputs[: len(equation.outvars)], outputs[len(equation.outvars) :]
    if state:
        visitor = jax.tree.unflatten(structure, jax.lax.stop_gradient(state))
    return results, visitor
