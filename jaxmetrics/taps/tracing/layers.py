"""Tells a scan over a model's layers from a loop over time, for the taps of `instrument`.

Each module leaves a mark whose operands are its parameters. If those come from what a scan scans
over, each iteration has parameters of its own. This is decided when the scan is bound, because
`grad` and `remat` later move the marks and the taps into different scans.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend import core

from jaxmetrics.core import keys
from jaxmetrics.taps.models.module_taps import ModuleTap, Parameters
from jaxmetrics.taps.models.recording import recorders
from jaxmetrics.taps.tracing import edits, jaxprs, search

_Module = tuple[str, str]  # a model's key, and a path in it


def with_layers_marked(params: jaxprs.Params) -> jaxprs.Params:
    """A scan's parameters, with each module's taps told whether to keep its iterations apart."""
    models = frozenset(recorder.key for recorder in recorders.get())
    if not models:  # the scan is around the model
        return params
    body = jaxprs.opened(params["jaxpr"])[0]
    constants, carried, scanned = jaxprs.scan_operands(params, body.invars)
    # `fori_loop` carries its index, with which a model may pick each layer's parameters.
    counters = [
        x.aval.shape == () and jnp.issubdtype(x.aval.dtype, jnp.signedinteger) for x in carried
    ]
    varies: dict[_Module, bool] = {}
    _follow(body, [False] * len(constants) + counters + [True] * len(scanned), varies)
    return edits.edited_params(params, _Mark(models, frozenset(varies.items())))


def _follow(jaxpr: core.Jaxpr, inputs: Sequence[bool], varies: dict[_Module, bool]) -> list[bool]:
    """Which results depend on the flagged inputs. Notes the same of each mark, in `varies`."""
    flagged = {variable for variable, flag in zip(jaxpr.invars, inputs, strict=True) if flag}

    def flags(atoms: Sequence[object]) -> list[bool]:
        return [isinstance(atom, core.Var) and atom in flagged for atom in atoms]

    for equation in jaxpr.eqns:
        operands, tap = flags(equation.invars), equation.params.get("tap")
        if search.is_site(equation):
            operands = operands[equation.params["guards"] :]
        if isinstance(tap, Parameters):
            varies[tap.model, tap.path] = varies.get((tap.model, tap.path), False) or any(operands)
        results = [any(operands)] * len(equation.outvars)
        bodies = jaxprs.bodies(equation)
        for body in bodies:
            # A branch's index, and what only a loop's condition reads, come ahead of the rest.
            padded = [False] * len(body.invars) + operands
            found = _follow(body, padded[len(operands) :], varies)
            if len(bodies) == 1 and len(found) == len(results):
                results = found  # nnx's `remat` returns the parameters that it was given
        flagged.update(x for x, flag in zip(equation.outvars, results, strict=True) if flag)
    return flags(jaxpr.outvars)


@dataclasses.dataclass(frozen=True)
class _Mark(edits.Edit):
    """Adds this scan to the `loops` of the taps. A module with no parameters follows its parent."""

    models: frozenset[str]
    varies: frozenset[tuple[_Module, bool]]

    def site(self, equation: core.JaxprEqn, tap: object) -> core.JaxprEqn:
        own = equation.params["tap"]  # without the scopes, of which more may come
        if type(own) is not ModuleTap or own.model not in self.models:
            return equation
        varies = dict(self.varies)
        family = ((own.model, path) for path in (own.path, *keys.parents(own.path), ""))
        is_layer = next((varies[module] for module in family if module in varies), False)
        marked = dataclasses.replace(own, loops=(*own.loops, is_layer))
        return equation.replace(params=equation.params | {"tap": marked})
