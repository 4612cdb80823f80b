"""Carries a visitor into a `shard_map`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from jaxmetrics.core.axes import varying_like
from jaxmetrics.engine import subsets
from jaxmetrics.taps import scopes
from jaxmetrics.taps.primitives import collecting
from jaxmetrics.taps.tracing import internals, jaxprs, placements, search
from jaxmetrics.taps.tracing.collector import Collector
from jaxmetrics.taps.tracing.interpreter import Results, Visitor, rule_for, run
from jaxmetrics.taps.tracing.jaxprs import Params
from jaxmetrics.taps.tracing.placements import Specs


def register() -> None:
    """Notes the user's own `in_specs` on the name stack, when a `shard_map` is first bound."""
    bind: Callable = internals.shard_map_p.bind_with_trace

    @internals.shard_map_p.def_bind_with_trace
    def bind_noted(current: Any, operands: Sequence[Any], types: Any, params: Params) -> Any:
        if collecting.value:
            names = source_info_util.current_name_stack()
            note = Specs.of(params, names)
            if note not in scopes.notes(names, Specs):
                with jax.named_scope(note):
                    return bind(current, operands, types, params)
        return bind(current, operands, types, params)


@rule_for("shard_map")
def _shard_map(equation: JaxprEqn, operands: Sequence[Any], visitor: Visitor) -> Results:
    if isinstance(visitor, Collector):
        return _collected(equation, operands, visitor)

    def on_device(operands: Sequence[Any], guard: Visitor) -> Results:
        return run(equation.params["jaxpr"], operands, guard)[0], None

    return _mapped(equation.params, on_device, PartitionSpec())(list(operands), visitor)[0], visitor


def _collected(equation: JaxprEqn, operands: Sequence[Any], whole: Collector) -> Results:
    """Each device leaves its own partial results, and logs to its own part of the other keys."""
    body, axes = equation.params["jaxpr"], placements.split_axes(equation)

    def on_device(operands: Sequence[Any], part: Collector) -> Results:
        if axes:
            parts, mine = part.metrics.split(jax.lax.axis_size(axes)), jax.lax.axis_index(axes)
            part = part.replace_with(metrics=jax.tree.map(lambda array: array[mine], parts))
            part = varying_like(part, mine)
        results, part = run(body, operands, part)
        metrics = part.metrics
        if whole.is_open:  # to combine the other keys would take a collective
            updated = [x.key for each in part.left.partials if not each.recipe for x in each.ticks]
            metrics = subsets.only(metrics, updated) if updated else None
        return results, jax.tree.map(lambda array: array[None], (metrics, part.clock, part.left))

    moved = subsets.only(
        whole.metrics, whole.keys_fed_by(x.tap for x in search.logging_sites(body))
    )
    mapped = _mapped(equation.params, on_device, PartitionSpec(axes or None))
    results, (parts, clocks, left) = mapped(list(operands), whole.replace_with(metrics=moved))
    metrics = subsets.overwritten(whole.metrics, parts.combine()) if parts else whole.metrics
    clock = jax.tree.map(jnp.max, clocks)
    return results, whole.replace_with(metrics=metrics, clock=clock, left=left.stacked_by_devices())


def _mapped(params: Params, on_device: Callable, visitor_out: PartitionSpec) -> Callable:
    return jax.shard_map(
        on_device,
        mesh=params["mesh"],
        in_specs=(list(params["in_specs"]), PartitionSpec()),
        out_specs=(list(params["out_specs"]), visitor_out),
        axis_names=set(jaxprs.manual_axes(params)),
        check_vma=params["check_vma"],
    )
