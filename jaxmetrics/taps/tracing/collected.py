"""One call of a collected function: traces it, declares its keys, and runs it with the state."""

import collections
import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn

from jaxmetrics.core import keys, patterns
from jaxmetrics.core.axes import varying_axes
from jaxmetrics.engine import layout
from jaxmetrics.engine.derived import Formulas
from jaxmetrics.engine.metrics import Metrics, entries_of, locating, require_plain, with_entries
from jaxmetrics.taps.primitives import refuse
from jaxmetrics.taps.taps import Tap
from jaxmetrics.taps.tracing import edits, guards, jaxprs, layers, placements, search, self_check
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
    skip: tuple[str, ...],
) -> tuple[Result, Metrics]:
    guards.register()
    self_check.require()
    with made_pure(f, args, kwargs) as (call, finish):
        jaxpr, rebuild = jaxprs.trace(call)
        self_check.require()  # again, for the libraries that the function has imported
        layers.refuse_shared_elements(jaxpr, skip)
        jaxpr = _finished(jaxpr, skip)
        sites = [site for site in search.logging_sites(jaxpr) if isinstance(site.tap, Tap)]
        metrics = _declared(metrics, sites)
        collector = Collector.locating(locating(metrics)) if locate else Collector(metrics)
        if any(_shard_maps(site) for site in sites):
            jaxpr = placements.placed(jaxpr)
        with jaxprs.without_upgrades():
            results, collector = run(jaxpr, [], _varying_with(sites, collector))
        return finish(rebuild(results)), collector.metrics


def _finished(jaxpr: Jaxpr, skip: tuple[str, ...]) -> Jaxpr:
    """The jaxpr with each tap's final key, and without the skipped ones."""
    taps = [site.tap for site in search.sites(jaxpr) if isinstance(site.tap, Tap)]
    finish = edits.Finish(skip, tuple(_watch_keys(taps).items()))
    tapped = {key for tap in taps for key in finish.named(tap).keys}
    for pattern in skip:
        if not any(patterns.selects(key, pattern) for key in tapped):
            hint = keys.suggestion(pattern, tapped)
            warnings.warn(
                f"collect got skip={pattern!r}, which no tap matches. {hint}", stacklevel=4
            )
    return edits.edited(jaxpr, finish)


def _watch_keys(taps: Sequence[Tap]) -> dict[tuple[str, Hashable], str]:
    """Numbers the watches that have one key, as `optimizer` and `optimizer_2`."""
    taken = {parent for tap in taps for key in tap.keys for parent in (key, *keys.parents(key))}
    named: dict[tuple[str, Hashable], str] = {}
    for tap in taps:
        if tap.watched is not None and (tap.key, tap.watched.identity) not in named:
            numbered = (f"{tap.key}_{number}" for number in itertools.count(2))
            is_first = tap.key not in named.values()
            key = tap.key if is_first else next(each for each in numbered if each not in taken)
            named[tap.key, tap.watched.identity] = key
            taken.add(key)
    return named


def _declared(metrics: Metrics, sites: Sequence[Site]) -> Metrics:
    """The state with every tapped key, because a loop's carry cannot gain any."""
    _refuse_mixed_loops(sites)
    known, entries = entries_of(metrics), []
    formulas: Formulas = ()
    read = {source for entry in known.values() for source in entry.sources}
    for site in sites:
        tap = site.tap
        require_plain(metrics, tap.keys)
        if tap.watched is not None:
            tap.watched.check([each for x in _shard_maps(site) for each in _inputs_of(x)])
        if tap.declaration is None:
            new = tap.entries(known, read, _iterations(site) if any(tap.apart) else None)
        else:
            new, derived = layout.parse({tap.key: tap.declaration})
            formulas += derived
        entries += new
        for entry in new:
            known.setdefault(entry.key, entry)
            read.update(entry.sources)
    return with_entries(metrics, entries, formulas)


def _iterations(site: Site) -> int:
    """The number of iterations that a tap keeps apart."""
    loops = [each for each in site.around if each.primitive.name in ("scan", "while")]
    apart = zip(_scans(site)[::-1], site.tap.apart, strict=False)
    length = math.prod(scan.params["length"] for scan, flag in apart if flag)
    if not loops:
        problem = "no scan inside collect is around it"
        if getattr(jax.config, "jax_disable_jit", False):
            problem += " (jax_disable_jit turns a scan into a Python loop)"
    elif site.tap.by_iteration and loops[-1].primitive.name == "while":
        problem = "the innermost loop around it is a while_loop, whose length is not known"
    elif length > _MOST_ITERATIONS:
        problem = f"its scan has {length:,} iterations, and the limit is {_MOST_ITERATIONS:,}"
    else:
        return max(length, 1)
    remedy = "Leave by_iteration out, or number the groups yourself and use By."
    refuse(site.tap.keys, f"with by_iteration=True, since {problem}. {remedy}")


def _refuse_mixed_loops(sites: Sequence[Site]) -> None:
    """Raises if one key is indexed both by a scan and by another one inside it."""
    innermost, further_out = collections.defaultdict(set), collections.defaultdict(set)
    for site in sites:
        bodies = [id(scan.params["jaxpr"]) for scan in _scans(site)]
        for key in site.tap.keys if site.tap.by_iteration else ():
            innermost[key].update(bodies[-1:])
            further_out[key].update(bodies[:-1])
    mixed = [key for key in innermost if innermost[key] & further_out[key]]
    if mixed:
        refuse(
            mixed,
            "with by_iteration=True, since it is tapped both in a scan and in the loop around that "
            "scan. lax.map does so with the remainder of its batch_size. Give each loop a key of "
            "its own, or number the groups yourself and use By.",
        )


def _scans(site: Site) -> list[JaxprEqn]:
    return [each for each in site.around if each.primitive.name == "scan"]


def _shard_maps(site: Site) -> list[JaxprEqn]:
    return [each for each in site.around if each.primitive.name == "shard_map"]


def _inputs_of(shard_map: JaxprEqn) -> list[tuple[tuple[int, ...], jax.P]]:
    shapes = map(jaxprs.shape_of, shard_map.params["jaxpr"].invars)
    return list(zip(shapes, shard_map.params["in_specs"], strict=True))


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
