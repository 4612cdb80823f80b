"""The notes under a panel. They say what its curves would otherwise hide, and in which runs."""

import itertools
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

import numpy as np

from jaxmetrics.analysis.load.run import NO_POINTS, LoadedRun, first_few
from jaxmetrics.analysis.plot.view import View
from jaxmetrics.core.keys import NONFINITE, join, parents
from jaxmetrics.results.layers import Layered
from jaxmetrics.results.text import number_text
from jaxmetrics.runs.logs import Curve

_NOTABLE_SHARE = 0.1  # of the axis; seeds that log at differing steps all end a little apart
_MOST_FINDINGS = 3

RunCurves = Sequence[tuple[LoadedRun, Curve]]


def name_of(run: LoadedRun) -> str:
    """A run's name with its config's own texts, where its folder's name has such as `%20`."""
    return unquote(run.name)


def listed(runs: Iterable[LoadedRun]) -> str:
    """The names of the first few runs."""
    return first_few(repr(name_of(run)) for run in runs)


def has_ended(run: LoadedRun, key: str) -> bool:
    """Whether a run has gone on without a key for more than twice that key's longest gap."""
    steps, _ = run.log.curves.get(key, NO_POINTS)
    return bool(steps.size and run.last_step - steps[-1] > 2 * np.diff(steps).max(initial=0))


def notes_on_findings(
    quantity: Layered, runs: Sequence[LoadedRun], view: View, names_runs: bool
) -> list[str]:
    """The first few findings of `diagnose` in a panel. Non-finite values have their own notes."""
    notes = [
        f"{name_of(run)}: {finding.text}" if names_runs else finding.text
        for run in runs
        for finding in run.findings
        if finding.key == quantity.name and finding.kind != "nonfinite" and view.holds(finding.step)
    ]
    if len(notes) > _MOST_FINDINGS + 1:
        notes[_MOST_FINDINGS:] = [f"and {len(notes) - _MOST_FINDINGS:,} more findings"]
    return notes


def notes_on_curves(key: str, runs: Sequence[LoadedRun], drawn: RunCurves, view: View) -> list[str]:
    """The notes on one group in one panel. `drawn` has those of its `runs` that have a curve."""
    notes = []
    lacking = [run for run in runs if key not in run.log.curves and key not in run.log.copies]
    if 0 < len(lacking) < len(runs):
        having = len(runs) - len(lacking)
        notes.append(f"only {having} of {len(runs)} seeds have this key, not {listed(lacking)}")
    explained = {id(run) for run in lacking} | {id(run) for run, _ in drawn}
    if off_axis := [run for run in runs if id(run) not in explained]:
        lack = "value at the steps shown" if view.x == "step" else f"{view.x} for this key"
        notes.append(f"{listed(off_axis)} left out, with no {lack}")
    notes += notes_on_skipped([key], runs, view)
    infinite = [(run, int(np.isinf(y).sum())) for run, (_, y) in drawn]
    notes += _counted(infinite, "infinite value{s}")
    notes += notes_on_span(key, drawn, "seeds")
    if "y" in view.log:
        hidden = [(run, int(np.sum(y <= 0))) for run, (_, y) in drawn]
        notes += _counted(hidden, "value{s} of 0 or less off the log axis")
    return notes


def notes_on_skipped(keys: Sequence[str], runs: Sequence[LoadedRun], view: View) -> list[str]:
    """Counts the non-finite values that are in none of these keys' curves."""
    counters = {join(NONFINITE, name) for key in keys for name in (key, *parents(key))}

    def count(run: LoadedRun) -> int:
        logged = counters & run.log.curves.keys()
        total = sum(view.logged(run, name)[1].sum() for name in logged)
        if len(keys) == 1 and join(NONFINITE, keys[0]) in logged:  # an infinity has its own note
            total -= np.isinf(view.logged(run, keys[0])[1]).sum()
        return max(0, int(total))

    return _counted([(run, count(run)) for run in runs], "non-finite value{s} skipped")


def notes_on_far_starts(starts: RunCurves) -> list[str]:
    """Tells of the first values that were too large for the axis."""
    values = np.concatenate([NO_POINTS[1], *(y for _, (_, y) in starts)])
    farthest = number_text(max(values.tolist(), key=abs, default=0))
    counts = [(run, len(y)) for run, (_, y) in starts]
    return _counted(counts, f"first value{{s}} off the axis, as far as {farthest},")


def notes_on_span(key: str, drawn: RunCurves, noun: str) -> list[str]:
    """Names the runs that cut a band short, since it covers only the steps that all runs span."""
    if len(drawn) < 2:
        return []
    runs = [run for run, _ in drawn]
    starts, ends = np.array([(x[0], x[-1]) for _, (x, _) in drawn]).T
    margin = _NOTABLE_SHARE * (ends.max() - starts.min())
    is_short = ends < ends.max() - margin
    goes_on = np.array([has_ended(run, key) for run in runs])
    cuts = [
        (is_short & ~goes_on, "stopped early", "ends", ends.min()),
        (is_short & goes_on, "went on without this key", "ends", ends.min()),
        (starts > starts.min() + margin, "started late", "starts", starts.max()),
    ]
    return [
        f"{is_cut.sum()} of {len(runs)} {noun} {what} "
        f"({listed(itertools.compress(runs, is_cut))}), "
        f"so the band {verb} at {x:{',.0f' if abs(x) >= 100 else '.3g'}}"
        for is_cut, what, verb, x in cuts
        if is_cut.any()
    ]


def _counted(counts: Sequence[tuple[LoadedRun, int]], what: str) -> list[str]:
    total = int(sum(count for _, count in counts))
    if not total:
        return []
    runs = listed(run for run, count in counts if count)
    return [f"{total:,} {what.format(s='s' * (total > 1))} in {runs}"]
