"""Carries a visitor into a `shard_map`, and decides along which mesh axes its devices count.

Along an axis on which nothing in the `shard_map` varies, the devices only repeat each other, so
their taps count once. The jaxpr alone cannot show this: `grad` cuts a `shard_map` into several,
and the one that keeps a tap may have lost every sharded operand. So the user's own `in_specs` are
noted on the name stack when it is first bound.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax._src.shard_map import shard_map_p
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from jaxmetrics.core.axes import gather, varying_like
from jaxmetrics.engine import subsets
from jaxmetrics.taps import scopes
from jaxmetrics.taps.primitives import collecting, listed
from jaxmetrics.taps.tracing import jaxprs, search
from jaxmetrics.taps.tracing.collector import Collector
from jaxmetrics.taps.tracing.interpreter import Results, rule_for, run
from jaxmetrics.taps.tracing.jaxprs import Jaxpr, Params


class _Specs(scopes.Note):
    """A note of the axes that a `shard_map` maps, and of those along which each input is cut."""

    axes: tuple[Hashable, ...]
    cuts: list[set[Hashable]]

    @classmethod
    def of(cls, params: Params, names: source_info_util.NameStack) -> "_Specs":
        """The note that is on the name stack already, or else a new one."""
        axes = jaxprs.manual_axes(params)
        note = next((each for each in scopes.notes(names, cls) if each.axes == axes), None)
        if note is None:
            note = cls("on_mesh")
            note.axes = axes
            note.cuts = [set(jax.tree.leaves(list(spec))) for spec in params["in_specs"]]
        return note


def register() -> None:
    bind: Callable = shard_map_p.bind_with_trace

    @shard_map_p.def_bind_with_trace
    def bind_noted(current: Any, operands: Sequence[Any], types: Any, params: Params) -> Any:
        if collecting.value:
            names = source_info_util.current_name_stack()
            if (note := _Specs.of(params, names)) not in scopes.notes(names, _Specs):
                with jax.named_scope(note):
                    return bind(current, operands, types, params)
        return bind(current, operands, types, params)


@rule_for("shard_map")
def _shard_map(equation: JaxprEqn, operands: Sequence[Any], visitor: Any) -> Results:
    if isinstance(visitor, Collector):
        return _collected(equation, operands, visitor)

    def on_device(operands: Sequence[Any], guard: Any) -> Results:
        return run(equation.params["jaxpr"], operands, guard)[0], None

    return _mapped(equation.params, on_device, PartitionSpec())(list(operands), visitor)[0], visitor


def _collected(equation: JaxprEqn, operands: Sequence[Any], whole: Collector) -> Results:
    """Each device logs to its part of the tapped keys, and the parts are combined afterward."""
    params = equation.params
    specs = _Specs.of(params, equation.source_info.name_stack)
    taps = [site.tap for site in search.sites(params["jaxpr"])]
    counted, cast = _counted_axes(params, specs)
    _warn_of_whole_arrays(taps, specs)
    copies = whole.copies | (set(specs.axes) - set(counted))

    def on_device(operands: Sequence[Any], part: Collector) -> Results:
        if counted:
            parts, mine = (
                part.metrics.split(jax.lax.axis_size(counted)),
                jax.lax.axis_index(counted),
            )
            part = varying_like(part.holding(jax.tree.map(lambda x: x[mine], parts)), mine)
        if cast:
            part = varying_like(part, jax.lax.axis_index(cast))
        results, part = run(params["jaxpr"], operands, part)
        changed = part.metrics, part.taps_run
        if cast:  # these are copies, but JAX no longer knows that
            changed = jax.tree.map(lambda array: array[0], gather(changed, cast))
        return results, jax.tree.map(lambda array: array[None], changed)

    moved = subsets.only(whole.metrics, whole.keys_fed_by(taps))
    mapped = _mapped(params, on_device, PartitionSpec(counted or None))
    results, (parts, taps_run) = mapped(list(operands), whole.holding(moved, copies=copies))
    metrics = subsets.overwritten(whole.metrics, parts.combine())
    return results, whole.holding(metrics, taps_run=jax.tree.map(jax.numpy.max, taps_run))


def _mapped(params: Params, on_device: Callable, visitor_out: PartitionSpec) -> Callable:
    return jax.shard_map(
        on_device,
        mesh=params["mesh"],
        in_specs=(list(params["in_specs"]), PartitionSpec()),
        out_specs=(list(params["out_specs"]), visitor_out),
        axis_names=set(jaxprs.manual_axes(params)),
        check_vma=params["check_vma"],
    )


def _counted_axes(params: Params, specs: _Specs) -> tuple[tuple, tuple]:
    """The axes along which devices differ, and the others that values were only cast to vary on."""
    if not params["check_vma"]:
        return specs.axes, ()
    differing, typed = set().union(*specs.cuts), set()
    for equation in _equations(params["jaxpr"]):
        made = {axis for each in equation.outvars for axis in _varying(each.aval)}
        typed |= made
        # `axis_index`, `ppermute` and the like make devices differ. Casts and sums do not.
        if "axis_name" in equation.params and equation.primitive.name != "all_gather":
            differing |= made.intersection(jax.tree.leaves(equation.params["axis_name"]))
    typed |= {axis for each in params["jaxpr"].invars for axis in _varying(each.aval)}
    counted = tuple(axis for axis in specs.axes if axis in differing)
    return counted, tuple(axis for axis in specs.axes if axis in typed - differing)


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for body in jaxprs.bodies(equation):
            yield from _equations(body)


def _varying(aval: Any) -> frozenset[Hashable]:
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else frozenset()


def _warn_of_whole_arrays(taps: Sequence[Any], specs: _Specs) -> None:
    for tap in taps:
        assumed = tap.watched.assumed_cut if getattr(tap, "watched", None) else ()
        for axis in assumed:
            if axis in specs.axes and not all(axis in cut for cut in specs.cuts):
                warnings.warn(
                    f"The norms under {listed([tap.key])} may be too large. Under pmap or "
                    f"check_vma=False, watch takes every array to be sharded along {axis!r}, but "
                    "some input is whole on every device, and such an array counts once for each. "
                    "Use check_vma=True, or watch the sharded and whole parameters apart.",
                    stacklevel=2,
                )
