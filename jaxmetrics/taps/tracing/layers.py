"""Tells a scan over a model's layers from a loop over time, for the taps of `instrument`.

Each module leaves a mark whose operands are its parameters. If those come from what a scan scans
over, each iteration has parameters of its own. This is decided when the scan is bound, because
`grad` and `remat` later move the marks and the taps into different scans.

A layer's element is its iteration of the scan. `refuse_shared_elements` follows the marks' operands
through the whole program, to see whether that puts different layers into one.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxmetrics.core import keys
from jaxmetrics.taps.models.module_taps import ModuleTap, Parameters, Start
from jaxmetrics.taps.models.recording import recorders
from jaxmetrics.taps.primitives import refuse
from jaxmetrics.taps.taps import is_selected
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
        if type(own) not in (ModuleTap, Parameters) or own.model not in self.models:
            return equation
        varies = dict(self.varies)
        family = ((own.model, path) for path in (own.path, *keys.parents(own.path), ""))
        is_layer = next((varies[module] for module in family if module in varies), False)
        marked = dataclasses.replace(own, loops=(*own.loops, is_layer))
        return equation.replace(params=equation.params | {"tap": marked})


class _Source(NamedTuple):
    """Where an array comes from, as far as that tells which layers' parameters it holds."""

    number: int  # the same for arrays that are computed alike
    cut: int | None = None  # its first axis that a `shard_map` has cut
    is_passed_on: bool = False  # whether `ppermute` joins the devices of that cut, as in a pipeline
    is_of_stage: bool = False  # whether each device has another layer's


def refuse_shared_elements(jaxpr: jaxprs.Jaxpr, skip: Sequence[str]) -> None:
    """Raises if two scans, or the devices of a `shard_map`, give an element different layers."""
    taps = (site.tap for site in search.sites(jaxpr) if type(site.tap) is ModuleTap)
    layered = {(x.model, x.path) for x in taps if any(x.loops) and not is_selected(skip, x.key)}
    stacks: dict[str, dict[str, set[int]]] = {}  # by model and path, in the model's current call

    def check(mark: Parameters, parameters: Sequence[_Source]) -> None:
        if isinstance(mark, Start):
            stacks[mark.model] = {}
        if not any(mark.loops) or (mark.model, mark.path) not in layered:
            return
        name, numbers = [keys.join(mark.model, mark.path)], {x.number for x in parameters}
        if any(each.is_of_stage for each in parameters):
            refuse(
                name,
                "for each layer, since the devices of a shard_map hold different layers. Put "
                "collect inside the shard_map and read each stage's state apart, or leave these "
                "modules out with include.",
            )
        if stacks.setdefault(mark.model, {}).setdefault(mark.path, numbers) != numbers:
            refuse(
                name,
                "for each layer, since two scans run it with different parameters. Give each scan "
                "an instrument with a key of its own, or leave these modules out with include.",
            )

    if layered:
        _sources(jaxpr, [], check)


def _sources(jaxpr: jaxprs.Jaxpr, given: Sequence[_Source], check: Callable) -> list[_Source]:
    """The sources of a jaxpr's results. `check` is given each mark, with those of its operands."""
    jaxpr, constants = jaxprs.opened(jaxpr)
    known = {x: _Source(id(value)) for x, value in zip(jaxpr.constvars, constants, strict=False)}
    known.update(zip(jaxpr.invars[::-1], given[::-1], strict=False))

    def source(atom: Any) -> _Source:
        if isinstance(atom, core.Literal):
            return _Source(hash(str(atom.val)))
        return known.get(atom) or _Source(id(atom))

    for equation in jaxpr.eqns:
        operands, params = list(map(source, equation.invars)), equation.params
        name, count = equation.primitive.name, len(equation.outvars)
        if isinstance(params.get("tap"), Parameters):
            check(params["tap"], operands[params["guards"] :])
        results = [_result(equation, operands, at) for at in range(count)]
        if name == "scan":
            fixed, carried, stacked = jaxprs.scan_operands(params, operands)
            operands = [*fixed, *carried, *(_without_axes(x, [0], True) for x in stacked)]
        elif name == "shard_map":
            operands = _on_device(params, operands)
        bodies = jaxprs.bodies(equation)
        for body in bodies:
            found = _sources(body, operands, check)
            if name == "scan":  # `grad` may prepare each layer's parameters in a scan of its own
                results = [each._replace(cut=None) for each in found]
            elif name == "shard_map":
                results = [_Source(each.number) for each in found]
            elif len(bodies) == 1 and len(found) == count:
                results = found
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(source, jaxpr.outvars))


def _result(equation: core.JaxprEqn, operands: Sequence[_Source], at: int) -> _Source:
    name, params = equation.primitive.name, equation.params
    picks = name in ("slice", "dynamic_slice", "split", "rev")
    numbers = tuple(each.number for each in operands)
    number = hash((name, at, numbers, str(params) if picks else None))
    if picks:
        return operands[0]._replace(number=number)
    if len(operands) != 1:
        return _Source(number)
    (source,) = operands  # a cast or a new layout is of the same layers
    if source.cut is None:
        return source
    if name == "squeeze":
        return _without_axes(source, params["dimensions"], source.is_passed_on)
    if name == "transpose":
        return source._replace(cut=params["permutation"].index(source.cut))
    before, after = (jaxprs.shape_of(x[0]) for x in (equation.invars, equation.outvars))
    is_kept = before == after or (name == "reshape" and source.cut == 0 and source.is_passed_on)
    return source if is_kept else source._replace(cut=None)


def _without_axes(source: _Source, axes: Sequence[int], are_layers: bool) -> _Source:
    if source.cut is None:
        return source
    if source.cut in axes:
        return source._replace(cut=None, is_of_stage=are_layers)
    return source._replace(cut=source.cut - sum(axis < source.cut for axis in axes))


def _on_device(params: jaxprs.Params, operands: Sequence[_Source]) -> list[_Source]:
    """The sources of the inputs of a `shard_map`'s body."""
    inner = jaxprs.all_equations(params["jaxpr"])
    permuted = jax.tree.leaves(
        [x.params["axis_name"] for x in inner if x.primitive.name == "ppermute"]
    )

    def entering(source: _Source, spec: jax.P) -> _Source:
        for cut, names in enumerate(spec):
            axes = {name for name in jax.tree.leaves(names) if params["mesh"].shape[name] > 1}
            if axes:
                return _Source(source.number, cut, not axes.isdisjoint(permuted))
        return source

    return list(map(entering, operands, params["in_specs"]))
