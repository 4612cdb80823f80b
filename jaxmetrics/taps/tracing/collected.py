"""One call of a collected function: traces it, declares its keys, and runs it with the state."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax

from jaxmetrics.core import keys
from jaxmetrics.core.axes import varying_axes
from jaxmetrics.engine.metrics import Metrics, locating
from jaxmetrics.taps.primitives import refuse, tap_p
from jaxmetrics.taps.taps import Tap
from jaxmetrics.taps.tracing import derivatives, edits, jaxprs, search, self_check  # noqa: F401
from jaxmetrics.taps.tracing.collector import Collector
from jaxmetrics.taps.tracing.interpreter import run
from jaxmetrics.taps.tracing.jaxprs import Jaxpr
from jaxmetrics.taps.tracing.nnx_objects import made_pure
from jaxmetrics.taps.tracing.search import Site

Result = TypeVar("Result")

_MOST_ITERATIONS = 1024


def collected_call(
    f: Callable[..., Result],
    metrics: Metrics,
    args: tuple,
    kwargs: dict,
    locate: bool,
    skipped: tuple[str, ...],
) -> tuple[Result, Metrics]:
    self_check.require()
    with made_pure(f, args, kwargs) as (call, finish):
        jaxpr, rebuild = jaxprs.trace(call)
        sites = _kept_sites(jaxpr, skipped)
        collector = _start(metrics, sites, locate)
        with jaxprs.without_upgrades():
            results, collector = run(edits.edited(jaxpr, edits.Finish(skipped)), [], collector)
        return finish(rebuild(results)), collector.metrics


def _kept_sites(jaxpr: Jaxpr, skip: Sequence[str]) -> list[Site]:
    """The taps that log values and are not skipped. Warns of a name that skips nothing."""
    sites = [site for site in search.sites(jaxpr) if isinstance(site.tap, Tap)]
    tapped = {key for site in sites for key in site.tap.keys}
    for name in skip:
        if not any(keys.is_under(key, name) for key in tapped):
            hint = keys.suggestion(name, tapped)
            warnings.warn(f"collect got skip={name!r}, which no tap matches. {hint}", stacklevel=4)
    kept = (site._replace(tap=site.tap.without(skip)) for site in sites)
    return [site for site in kept if site.tap is not None and site.equation.primitive is tap_p]


def _start(metrics: Metrics, sites: Sequence[Site], locate: bool) -> Collector:
    """The collector, with every key declared, because a loop's carry cannot gain any."""
    _warn_of_shared_watch_keys(site.tap for site in sites)
    for site in sites:
        metrics = site.tap.declare(metrics, _iterations(site) if site.tap.by_iteration else None)
    if locate:
        collector = Collector.locating(locating(metrics))
    else:
        collector = Collector(metrics, () if any(x.tap.by_iteration for x in sites) else None)
    return _varying_with(sites, collector)


def _iterations(site: Site) -> int:
    """The length of the scan whose iterations a tap keeps apart."""
    loops = [each for each in site.around if each.primitive.name in ("scan", "while")]
    if not loops:
        problem = "no scan inside collect is around it"
        if getattr(jax.config, "jax_disable_jit", False):
            problem += " (jax_disable_jit turns a scan into a Python loop)"
    elif loops[-1].primitive.name == "while":
        problem = "the innermost loop around it is a while_loop, whose length is not known"
    elif (length := loops[-1].params["length"]) > _MOST_ITERATIONS:
        problem = f"its scan has {length:,} iterations, and the limit is {_MOST_ITERATIONS:,}"
    else:
        return max(length, 1)
    remedy = "Leave by_iteration out, or number the groups yourself and use By."
    refuse(site.tap.keys, f"with by_iteration=True, since {problem}. {remedy}")


def _warn_of_shared_watch_keys(taps: Iterable[Tap]) -> None:
    identities: dict[str, set[Any]] = {}
    for tap in taps:
        if tap.watched is not None:
            identities.setdefault(tap.key, set()).add(tap.watched.identity)
    for key in (key for key, found in identities.items() if len(found) > 1):
        warnings.warn(
            f"Several optimizers, or several sets of parameters, are watched under {key!r}, so "
            "their norms are averaged together. Give each its own key, as in watch(optimizer, "
            "key='actor'), or put one watch around the whole multi_transform.",
            stacklevel=5,
        )


def _varying_with(sites: Sequence[Site], collector: Collector) -> Collector:
    """Under `shard_map`, a loop's carry must already vary over the devices that its data will."""
    types: list[Any] = [atom.aval for site in sites for atom in site.equation.invars]
    axes = set().union(*(each.manual_axis_type.varying for each in types))
    axes.update(axis for site in sites for axis in site.tap.copies)
    axes &= set(jax.sharding.get_abstract_mesh().manual_axes)

    def varying(array: jax.Array) -> jax.Array:
        missing = tuple(axes - varying_axes(array))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(varying, collector) if axes else collector
