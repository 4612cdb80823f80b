"""Drops or changes the taps of a jaxpr, without tracing it again.

An edit leaves every jaxpr's inputs and outputs as they are, so it gets into any primitive, and
keeps all of that primitive's parameters. It also gets into the rules of custom derivatives, at the
time when JAX traces them. To carry a value to the taps, see `interpreter.py`.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax.extend import core, linear_util

from jaxmetrics.taps import scopes
from jaxmetrics.taps.primitives import TAP_EFFECT, Role, tap_p, warn_too_late
from jaxmetrics.taps.taps import is_selected
from jaxmetrics.taps.tracing import jaxprs, search
from jaxmetrics.taps.tracing.jaxprs import Jaxpr

# Parameters that are functions which trace a jaxpr when JAX first needs it.
_LATE_JAXPRS = (*search.CUSTOM_RULES.values(), "fun_jaxpr_thunk")

# So that JAX's caches, which know a jaxpr by its identity, still find an edited one.
_edited: weakref.WeakKeyDictionary[Jaxpr, dict[Any, Jaxpr | None]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Edit:
    """What becomes of each equation. This base class changes nothing."""

    def enters(self, equation: core.JaxprEqn) -> bool:
        return search.may_reach_taps(equation)

    def site(self, equation: core.JaxprEqn, tap: Any) -> core.JaxprEqn | None:
        """The replacement of a tap's equation. `tap` has its full key."""
        return equation

    def other(self, equation: core.JaxprEqn) -> core.JaxprEqn | None:
        """The replacement of any other equation that it enters, once its bodies are edited."""
        return equation

    def keeps(self, effect: Any) -> bool:
        return True

    def for_rules(self, equation: core.JaxprEqn, prefix: str) -> "Edit":
        """The edit for the rules of this call of a custom derivative."""
        return self


@dataclasses.dataclass(frozen=True)
class Mute(Edit):
    """Drops the taps of some keys, or else every `tap` and `tap_grad`."""

    keys: frozenset[str] | None = None

    def site(self, equation: core.JaxprEqn, tap: Any) -> core.JaxprEqn | None:
        if self.keys is None:
            return dropped(equation)
        if equation.primitive is not tap_p or self.keys.isdisjoint(tap.keys):
            return equation
        rest = None if self.keys.issuperset(tap.keys) else tap.without(self.keys.__contains__)
        if rest is None:
            return None
        old = equation.params["tap"]  # without the scopes, of which more may come
        rest = dataclasses.replace(rest, key=old.key, has_full_key=old.has_full_key)
        return equation.replace(params=equation.params | {"tap": rest})


@dataclasses.dataclass(frozen=True)
class Finish(Edit):
    """Makes a traced function ready for the `Collector`, which needs to know no scope or `skip`.

    Whatever would tap only under a `grad` around `collect` is turned into a warning.
    """

    skip: tuple[str, ...]
    renamed: tuple[tuple[tuple[str, Hashable], str], ...] = ()  # by each watch's key and identity

    def named(self, tap: Any) -> Any:
        if getattr(tap, "watched", None) is None:
            return tap
        return dataclasses.replace(tap, key=dict(self.renamed)[tap.key, tap.watched.identity])

    def site(self, equation: core.JaxprEqn, tap: Any) -> core.JaxprEqn | None:
        kept = self.named(tap).without(functools.partial(is_selected, self.skip))
        if kept is not None and equation.primitive is tap_p:
            return equation.replace(params=equation.params | {"tap": kept})
        return dropped(equation, kept)

    def for_rules(self, equation: core.JaxprEqn, prefix: str) -> Edit:
        return _TooLate(self.skip).for_rules(equation, prefix)


@dataclasses.dataclass(frozen=True)
class _TooLate(Edit):
    """Drops every tap, with a warning unless its key is skipped or was logged by the function."""

    quiet: tuple[str, ...]

    def site(self, equation: core.JaxprEqn, tap: Any) -> core.JaxprEqn | None:
        lost = [key for key in tap.keys if not is_selected(self.quiet, key)]
        if lost and equation.primitive is tap_p:
            warn_too_late(lost)
        return dropped(equation, tap if lost else None)

    def for_rules(self, equation: core.JaxprEqn, prefix: str) -> Edit:
        own = search.tapped_keys(equation.params["call_jaxpr"], prefix)
        return _TooLate((*self.quiet, *sorted(own)))


def edited(jaxpr: Jaxpr, edit: Edit, prefix: str = "") -> Jaxpr:
    """The jaxpr after an edit. `prefix` is from the scopes around it."""
    known = _edited.setdefault(jaxpr, {})
    if (edit, prefix) not in known:
        new = None  # not the jaxpr itself, which would then never be freed
        if any(map(edit.enters, jaxpr.eqns)):
            changed = (edited_equation(each, edit, prefix) for each in jaxpr.eqns)
            equations = [each for each in changed if each is not None]
            new = jaxprs.with_equations(jaxpr, equations, _effects(jaxpr, equations, edit))
        known[edit, prefix] = new
    return known[edit, prefix] or jaxpr


def edited_equation(equation: core.JaxprEqn, edit: Edit, prefix: str = "") -> core.JaxprEqn | None:
    if not edit.enters(equation):
        return equation
    prefix = scopes.prefix_of(equation.source_info.name_stack, prefix)
    if search.is_site(equation):
        return edit.site(equation, equation.params["tap"].under(prefix))
    params = edited_params(equation.params, edit, prefix)
    is_custom = equation.primitive.name in search.CUSTOM_RULES
    for_rules = edit.for_rules(equation, prefix) if is_custom else edit
    for name in params.keys() & _LATE_JAXPRS:
        late = params[name], for_rules, prefix
        params[name] = _edited_thunk(*late) if is_custom else functools.partial(_edited_late, *late)
    if is_custom and "bwd" in params:
        params["bwd"] = edited_rule(params["bwd"], for_rules, prefix)
    effects = _effects(equation, list(core.jaxprs_in_params(params)), edit)
    return edit.other(equation.replace(params=params, effects=effects))


def edited_params(params: jaxprs.Params, edit: Edit, prefix: str = "") -> dict[str, Any]:
    return jaxprs.with_bodies(params, lambda body: edited(body, edit, prefix))


def call_edited(function: Callable[[], Any], edit: Edit, prefix: str = "") -> Any:
    """The function's result, with its taps edited."""
    jaxpr, rebuild = jaxprs.trace(function)
    return rebuild(jaxprs.evaluate(edited(jaxpr, edit, prefix), []))


@linear_util.transformation2
def edited_rule(rule: Callable, edit: Edit, prefix: str, *args: Any) -> Any:
    return call_edited(lambda: rule(*args), edit, prefix)


def _edited_late(thunk: Callable, edit: Edit, prefix: str, *args: Any) -> tuple[Any, ...]:
    # JAX keeps what the thunk returns. So it must have its taps, even if this edit drops them all.
    with jaxprs.with_taps():
        jaxpr, *rest = thunk(*args)
    return edited(jaxpr, edit, prefix), *rest


_edited_thunk = linear_util.transformation2(_edited_late)


def dropped(equation: core.JaxprEqn, tap: Any = None) -> core.JaxprEqn | None:
    """Nothing for a `tap`. For a `tap_grad`, the identity, whose transpose warns of `tap`."""
    if equation.primitive is tap_p:
        return None
    value = equation.invars[equation.params["guards"]]
    warns = tap is not None and equation.params["role"] is Role.VALUE
    changed = {"tap": tap, "guards": 0, "role": Role.TOO_LATE if warns else Role.DROPPED}
    return equation.replace(invars=[value], params=equation.params | changed)


def _effects(old: Any, parts: Sequence[Any], edit: Edit) -> frozenset[Any]:
    """The effects of a jaxpr or equation that is now made of these equations or jaxprs."""
    logs = any(TAP_EFFECT in part.effects for part in parts)
    return frozenset(x for x in old.effects if edit.keeps(x) and (logs or x != TAP_EFFECT))
