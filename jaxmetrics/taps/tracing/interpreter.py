"""Runs a jaxpr again, and carries a visitor through its control flow to every tap.

A visitor is a pytree, so that a loop can carry it. There are two. `Guard` hands each tap one more
flag, while the user's function is being traced. `Collector` holds the state, afterward. The rules
that get them through each primitive are in `control_flow.py`, `derivatives.py` and `shard_maps.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from flax import struct
from jax.extend import core

from jaxmetrics.taps.primitives import refuse
from jaxmetrics.taps.tracing import jaxprs, search
from jaxmetrics.taps.tracing.jaxprs import Jaxpr

Results = tuple[Sequence[jax.Array], Any]  # an equation's or jaxpr's, and the visitor after it


class Visitor:
    """What the rules need of a visitor."""

    def enters(self, equation: core.JaxprEqn) -> bool:
        raise NotImplementedError

    def visit(self, equation: core.JaxprEqn, operands: list[Any]) -> Results:
        """The results of a tap's equation, and the visitor after it."""
        raise NotImplementedError

    def through(self, equation: core.JaxprEqn, rule: Callable[[Self], Results]) -> Results:
        """The same for an equation with bodies, which `rule` runs with a given visitor."""
        return rule(self)

    def settled(self) -> Self:
        """The visitor at the end of a body, in a form that the body can return."""
        return self

    def in_loop(self, first: int) -> Self:
        """The visitor on entering a loop, whose first iteration has this index."""
        return self

    def stepped(self, by: int) -> tuple[Self, Any]:
        """The visitor for the innermost loop's next iteration, and arrays for a scan to stack."""
        return self, None

    def after_scan(self, stacked: Any, length: int, first: int) -> Self:
        return self


@struct.dataclass
class Guard(Visitor):
    """Gives each tap one more guard; see `primitives.py`."""

    flag: jax.Array
    idles: bool = struct.field(pytree_node=False, default=False)

    def enters(self, equation: core.JaxprEqn) -> bool:
        return search.may_reach_taps(equation)

    def visit(self, equation: core.JaxprEqn, operands: list[Any]) -> Results:
        params = equation.params
        more = {"guards": params["guards"] + 1, "idles": params["idles"] or self.idles}
        return jaxprs.bind(equation.replace(params=params | more), [self.flag, *operands]), self


Rule = Callable[[core.JaxprEqn, Sequence[Any], Any], Results]

_rules: dict[str, Rule] = {}


def rule_for(*primitives: str) -> Callable[[Rule], Rule]:
    """Registers how a visitor gets through the primitives of these names."""

    def register(rule: Rule) -> Rule:
        _rules.update(dict.fromkeys(primitives, rule))
        return rule

    return register


def run(jaxpr: Jaxpr, operands: Sequence[Any], visitor: Any) -> tuple[list[Any], Any]:
    """The jaxpr's results, and the visitor after all its taps."""

    def step(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        nonlocal visitor
        name, results = equation.primitive.name, None
        if not visitor.enters(equation):
            pass
        elif search.is_site(equation):
            results, visitor = visitor.visit(equation, operands)
        elif name in _rules:
            results, visitor = visitor.through(
                equation, functools.partial(_rules[name], equation, operands)
            )
        elif found := [key for site in search.sites_of(equation) for key in site.tap.keys]:
            refuse_inside(name, found)
        return jaxprs.bind(equation, operands) if results is None else results

    results = jaxprs.evaluate(jaxpr, operands, step)
    return results, visitor.settled()


def refuse_inside(primitive: str, keys: Sequence[str]) -> None:
    refuse(
        keys,
        f"from inside {primitive}, where there is no way to carry a state. Return the value from "
        "there, and tap it in the caller.",
    )
