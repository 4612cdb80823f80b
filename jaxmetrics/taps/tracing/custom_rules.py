"""Makes a function's taps count once a call, whatever the rules of its custom derivative do.

`grad` runs the rules in place of the function. They may never call it, call it twice, call it at
other points, or call it again in the backward pass. So the function is traced once more to find
its taps, those are run beside the rule, and the rules' own taps of the same keys are dropped.

Most forward rules simply repeat the function. If a rule's taps are the same computation as the
function's, they are kept instead, and nothing runs twice.
"""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core, linear_util
from jax.extend.core.primitives import custom_jvp_call_p, custom_vjp_call_p

from jaxmetrics.taps.primitives import collecting, listed, refuse
from jaxmetrics.taps.tracing import edits, jaxprs, model_state, search, taps_alone
from jaxmetrics.taps.tracing.jaxprs import Jaxpr


@dataclasses.dataclass(eq=False)
class _Own:
    """The keys that a function taps, and from which lines. The forward rule fills this in."""

    keys: frozenset[str] = frozenset()
    lines: frozenset[tuple[str, int]] = frozenset()


def register() -> None:
    # A JVP rule gets the primals and then the tangents; a VJP rule, each primal and then a flag.
    _wrap_rules(custom_jvp_call_p, lambda arguments: arguments[: len(arguments) // 2])
    _wrap_rules(custom_vjp_call_p, lambda arguments: arguments[::2])


def _wrap_rules(primitive: core.Primitive, primals_of: Callable[[Sequence], Sequence]) -> None:
    bind: Callable = primitive.bind_with_trace

    @primitive.def_bind_with_trace
    def bind_wrapped(current: Any, operands: Sequence[Any], types: Any, params: Any) -> Any:
        if collecting.value and jaxprs.differentiates(current, operands):
            function, forward, *backward = params["subfuns"]
            if not search.is_jax_mathematics(function):
                own = _Own()
                rules = [_forward(forward, function, primals_of, own)]
                rules += [_backward(rule, own) for rule in backward]
                params = {**params, "subfuns": (function, *rules)}
        return bind(current, operands, types, params)


@linear_util.transformation2
def _forward(rule: Callable, function: Any, primals_of: Callable, own: _Own, *args: Any) -> Any:
    original = _rehearsed(function, primals_of(args))
    if original is None or not (keys := search.tapped_keys(original)):
        return rule(*args)
    own.keys, own.lines = keys, frozenset(x.tap.line for x in search.logging_sites(original))

    # What the rule changes in a model must come out of this trace, as its results do.
    before, counters = model_state.snapshot(), model_state.key_counters()
    unchanged = set(map(id, jax.tree.leaves(before)))
    replacement, rebuild = jaxprs.trace(lambda: (rule(*args), model_state.snapshot()), unchanged)
    alone = taps_alone.sliced(original)
    is_repeat = taps_alone.are_same(alone, taps_alone.sliced(replacement, keys))
    if not is_repeat:
        jaxprs.evaluate(taps_alone.detached(alone), [])
        replacement = _without(own, replacement)
    results, after = rebuild(_run_from(counters, replacement, keys))
    after.restore()
    return results


def _run_from(counters: model_state.Snapshot, rule: Jaxpr, keys: frozenset[str]) -> list[Any]:
    """Runs a traced rule, with linen's key counters as they were when that rule began.

    Under a second derivative, JAX only now traces the rules of the functions that the rule calls.
    They get the keys that they would have got without `collect`, if nothing else in it drew any.
    """
    counters.restore()
    drawn = model_state.total_draws()
    results = jaxprs.evaluate(rule, [])
    if model_state.total_draws() != drawn:
        refuse(
            keys,
            "under a second derivative, since that may change the random keys that the rules of "
            "its custom derivative draw. Draw the keys outside that function and pass them in, or "
            "tap its result in the caller.",
        )
    return results


@linear_util.transformation2
def _backward(rule: Callable, own: _Own, *args: Any) -> Any:
    if not own.keys:
        return rule(*args)
    jaxpr, rebuild = jaxprs.trace(lambda: rule(*args))
    return rebuild(jaxprs.evaluate(_without(own, jaxpr), []))


def _rehearsed(function: linear_util.WrappedFun, operands: Sequence[Any]) -> Jaxpr | None:
    """Traces a function that JAX is not going to call, and forgets that it was called."""
    before = model_state.snapshot()
    try:
        return jaxprs.trace(lambda: function.call_wrapped(*operands))[0]
    except Exception as error:  # the program may well run, since it only needs the rules
        warnings.warn(
            f"collect could not trace {jaxprs.source_of(function)} to find its taps, because it "
            f"raised {error!r:.200}. Only the taps that its custom derivative runs are counted.",
            stacklevel=2,
        )
        return None
    finally:
        before.restore()
        for store in function.stores:
            if store is not None:
                store.reset()


def _without(own: _Own, rule: Jaxpr) -> Jaxpr:
    """A rule without its taps of the function's keys. Warns of those that are not a repeat."""
    others = (site for site in search.logging_sites(rule) if site.tap.line not in own.lines)
    if lost := own.keys.intersection(key for site in others for key in site.tap.keys):
        warnings.warn(
            f"{listed(lost)} is tapped both by a function and by a rule of its custom derivative, "
            "and only the function's tap counts. Give the rule's tap another key.",
            stacklevel=2,
        )
    return edits.edited(rule, edits.Mute(own.keys))
