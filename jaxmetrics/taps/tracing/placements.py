"""Follows values through the `shard_map`s of a jaxpr, to tell each tap its `Placement`.

JAX's types say along which axes a value varies, but that is not enough. They call a gathered value
varying, cannot tell a constant from an input, and say nothing under `check_vma=False`.
"""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.extend.source_info_util import NameStack

from jaxmetrics.taps import scopes
from jaxmetrics.taps.meshes import Axes, Placement, Spread
from jaxmetrics.taps.primitives import tap_p
from jaxmetrics.taps.tracing import jaxprs, search
from jaxmetrics.taps.tracing.jaxprs import Jaxpr, Params

_JOINS = ("psum", "pmax", "pmin", "all_gather")  # each gives all its devices the same result
_CALLS = {"jit", "closed_call", "core_call", "call", "remat2", "cond", *search.CUSTOM_RULES}

# So that JAX's caches, which know a jaxpr by its identity, still find a placed one.
_placed: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, tuple]] = weakref.WeakKeyDictionary()


class Specs(scopes.Note):
    """A note of the axes that the user's `shard_map` maps, and of those along which it cuts inputs.

    `grad` makes several of it, and the one that keeps a tap may have lost every sharded operand.
    """

    axes: tuple[Hashable, ...]
    cuts: Axes

    @classmethod
    def of(cls, params: Params, names: NameStack) -> "Specs":
        """The note that is on the name stack already, or else a new one."""
        axes = jaxprs.manual_axes(params)
        note = next((each for each in scopes.notes(names, cls) if each.axes == axes), None)
        if note is None:
            note = cls("on_mesh")
            note.axes, note.cuts = axes, _cuts(params["in_specs"])
        return note


class _Origin(NamedTuple):
    """What went into a value."""

    has_input: bool = False
    differs: Axes = frozenset()  # axes along which something differs
    joined: Axes = frozenset()  # axes along which a collective made something equal
    within: tuple[Specs, "_Origin"] | None = None  # in the `shard_map` that returned it


class _Around(NamedTuple):
    """The `shard_map`s around a place."""

    placement: Placement = Placement()
    unchecked: Axes = frozenset()


_INPUT = _Origin(has_input=True)


def placed(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr of a collected function, with the parameter `placement` for each tap."""
    return _followed(jaxpr, (), _Around())[0]


def split_axes(equation: core.JaxprEqn) -> tuple[Hashable, ...]:
    """The axes of a `shard_map` along which JAX cannot be sure that its devices agree."""
    axes, body = jaxprs.manual_axes(equation.params), equation.params["jaxpr"]
    if not equation.params["check_vma"]:
        return axes
    variables = [
        *body.invars,
        *(each for inner in jaxprs.all_equations(body) for each in inner.outvars),
    ]
    typed = _varying_axes(equation).union(*map(_typed, variables))
    return tuple(axis for axis in axes if axis in typed)


def _followed(
    jaxpr: Jaxpr, given: Sequence[_Origin], around: _Around
) -> tuple[Jaxpr, list[_Origin]]:
    known = _placed.setdefault(jaxpr, {})
    key = tuple(given), around
    if key not in known:
        known[key] = _follow(jaxpr, given, around)
    new, results = known[key]
    return new or jaxpr, results


def _follow(jaxpr: Jaxpr, given: Sequence[_Origin], around: _Around) -> tuple[Jaxpr | None, list]:
    inner, is_inside = jaxprs.opened(jaxpr)[0], bool(around.placement.axes)
    origins = dict(zip(inner.invars[::-1], given[::-1], strict=False))

    def origin(atom: Any) -> _Origin:
        if isinstance(atom, core.Literal):
            return _Origin(has_input=not is_inside)
        found = origins.get(atom, _INPUT)
        return found._replace(differs=found.differs & (_typed(atom) | around.unchecked))

    equations = []
    for equation in inner.eqns:
        operands, name = list(map(origin, equation.invars)), equation.primitive.name
        if equation.primitive is tap_p:
            equation, results = _with_placement(equation, operands, around), []
        elif name == "shard_map":
            equation, results = _shard_map(equation, operands, around)
        elif name in ("scan", "while"):
            equation, results = _loop(equation, operands, around)
        elif name in _CALLS:
            equation, results = _call(equation, operands, around)
        else:
            result = _result(equation, operands, around) if is_inside else _INPUT
            results = [result] * len(equation.outvars)
        equations.append(equation)
        origins.update(zip(equation.outvars, results, strict=True))
    new = jaxprs.with_equations(jaxpr, equations, jaxpr.effects) if search.may_tap(jaxpr) else None
    return new, list(map(origin, inner.outvars))


def _with_placement(
    equation: core.JaxprEqn, operands: Sequence[_Origin], around: _Around
) -> core.JaxprEqn:
    def spread(atom: Any, origin: _Origin) -> Spread:
        typed = _typed(atom) & around.placement.varying
        if equation.params["tap"].is_gradient:  # each device may hold a share, however equal
            return Spread(typed | around.unchecked, has_input=True)
        differs = origin.differs & around.placement.varying
        return Spread(differs | (typed - origin.joined), origin.has_input)

    spreads, count = tuple(map(spread, equation.invars, operands)), equation.params["guards"]
    placement = around.placement._replace(guards=spreads[:count], values=spreads[count:])
    return equation.replace(params=equation.params | {"placement": placement})


def _result(equation: core.JaxprEqn, operands: Sequence[_Origin], around: _Around) -> _Origin:
    mixed, params = _mixed(operands), equation.params
    if equation.primitive.name.startswith(_JOINS):
        names = params.get("axes", params.get("axis_name"))
        axes = frozenset(() if params.get("axis_index_groups") else jax.tree.leaves(names))
        return _Origin(True, mixed.differs - axes, mixed.joined | axes)
    if equation.effects and "axis_name" not in params:  # as when it reads a `Ref`
        return mixed._replace(has_input=True, differs=around.placement.varying)
    return mixed._replace(differs=mixed.differs | _made_to_differ(equation))


def _call(equation: core.JaxprEqn, operands: Sequence[_Origin], around: _Around) -> tuple:
    """A body's inputs are the last operands. The one before them picks a branch."""
    each_body = []

    def follow(body: Jaxpr) -> Jaxpr:
        body, results = _followed(body, operands, around)
        each_body.append(results)
        return body

    params = jaxprs.with_bodies(equation.params, follow)
    index = operands[: equation.primitive.name == "cond"]
    results = [_mixed([*index, *each]) for each in zip(*each_body, strict=True)]
    return equation.replace(params=params), results


def _loop(equation: core.JaxprEqn, operands: Sequence[_Origin], around: _Around) -> tuple:
    params = dict(equation.params)
    going: list[_Origin] = []  # what decides whether a `while` goes on
    if equation.primitive.name == "scan":
        name, (constants, carry, rows) = "jaxpr", jaxprs.scan_operands(params, operands)
    else:
        name, rows = "body_jaxpr", []
        for_condition, constants, carry = jaxprs.while_operands(params, operands)
    while True:
        if "cond_jaxpr" in params:
            test = equation.params["cond_jaxpr"]
            params["cond_jaxpr"], going = _followed(test, [*for_condition, *carry], around)
        params[name], results = _followed(
            equation.params[name], [*constants, *carry, *rows], around
        )
        wider = [_mixed([*pair, *going]) for pair in zip(carry, results, strict=False)]
        if wider == carry:
            return equation.replace(params=params), [*carry, *results[len(carry) :]]
        carry = wider


def _shard_map(equation: core.JaxprEqn, operands: Sequence[_Origin], around: _Around) -> tuple:
    params, outer = equation.params, around.placement
    axes = frozenset(jaxprs.manual_axes(params))
    untyped = frozenset() if params["check_vma"] else axes
    placement = Placement(
        outer.axes | axes,
        outer.split.union(split_axes(equation)),
        outer.varying | _varying_axes(equation),
        outer.unchecked | {axis for axis in untyped if params["mesh"].shape[axis] > 1},
    )
    unchecked = around.unchecked | untyped
    specs = Specs.of(params, equation.source_info.name_stack)

    def entering(outside: _Origin, spec: jax.P) -> _Origin:
        # `grad` hands values from one half of a `shard_map` to the other, under specs of its own.
        if outside.within is not None and outside.within[0] is specs:
            return outside.within[1]
        return outside._replace(differs=outside.differs | _cuts([spec]))

    given = list(map(entering, operands, params["in_specs"]))
    body, found = _followed(params["jaxpr"], given, _Around(placement, unchecked))
    results = [
        _Origin(True, each.differs - axes, each.joined - axes, (specs, each)) for each in found
    ]
    return equation.replace(params=params | {"jaxpr": body}), results


def _varying_axes(equation: core.JaxprEqn) -> Axes:
    """The axes of a `shard_map` along which its inputs are cut, or its body tells devices apart."""
    specs = Specs.of(equation.params, equation.source_info.name_stack)
    varying = specs.cuts | _made_to_differ(equation)
    return frozenset(x for x in specs.axes if x in varying and equation.params["mesh"].shape[x] > 1)


def _made_to_differ(equation: core.JaxprEqn) -> Axes:
    """`axis_index`, `ppermute` and the like make devices differ."""
    if equation.primitive.name.startswith(_JOINS):
        return frozenset()
    inner = (_made_to_differ(each) for body in jaxprs.bodies(equation) for each in body.eqns)
    return frozenset(jax.tree.leaves(equation.params.get("axis_name"))).union(*inner)


def _cuts(specs: Iterable[jax.P]) -> Axes:
    return frozenset(axis for spec in specs for axis in jax.tree.leaves(list(spec)))


def _mixed(origins: Sequence[_Origin]) -> _Origin:
    differs = frozenset().union(*(each.differs for each in origins))
    joined = frozenset().union(*(each.joined for each in origins))
    return _Origin(any(each.has_input for each in origins), differs, joined)


def _typed(atom: Any) -> Axes:
    """The axes along which JAX takes a variable to vary."""
    aval = atom.aval
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else frozenset()
