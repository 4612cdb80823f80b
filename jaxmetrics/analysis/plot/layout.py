"""Works out all that a plot of learning curves shows, without drawing any of it."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxmetrics.analysis.compare.bootstrap import Band, across_seeds
from jaxmetrics.analysis.load import groups
from jaxmetrics.analysis.load.run import LoadedRun
from jaxmetrics.analysis.load.selection import RUN, entry_names, keys_under
from jaxmetrics.analysis.plot import notes
from jaxmetrics.analysis.plot.default_keys import counter_of_copy, default_quantities, quantities_in
from jaxmetrics.analysis.plot.grids import Grid, grid_of_layers
from jaxmetrics.analysis.plot.view import View, count_far_starts, later_size
from jaxmetrics.core.keys import Key, suggestion
from jaxmetrics.results.layers import Layered
from jaxmetrics.runs.logs import Curve

# Okabe and Ito's colours, which colour-blind readers can tell apart, without the faint yellow.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#333333")

# A point takes 21 bytes of a page, and a grid's cell a quarter of that. So they take 8 MB.
_POINTS_IN_A_PAGE = 380_000
_CELLS_IN_A_POINT = 4
_SHOWN_WEIGHT = 4  # a panel that is shown at first gets so many times the points of another
_FEWEST_POINTS, _MOST_POINTS = 12, 4000  # of a thinned curve, whatever the budget
_MOST_COLUMNS = 200  # more would be narrower than a phone's pixels, and a spike could be lost


class Group(NamedTuple):
    """The seeds of one experiment. They have one colour in all panels."""

    label: str
    runs: list[LoadedRun]
    seeds: str  # such as " (4 seeds)", to follow the label in a legend


class Seed(NamedTuple):
    """One run's curve, and the points that are too large to draw and go on the panel's edge."""

    run: LoadedRun
    curve: Curve
    beyond: Curve


class GroupCurves(NamedTuple):
    """One group in one panel.

    Attributes:
        group: Its index in the layout's groups.
        seeds: Each run that has the key.
        band: The line and the interval across those, if there are several.
    """

    group: int
    seeds: list[Seed]
    band: Band | None

    @property
    def seed_opacity(self) -> float:
        """Seeds are drawn faintly behind their band, and the more there are, the fainter."""
        return float(np.clip(2 / len(self.seeds), 0.02, 0.25))


class Panel(NamedTuple):
    """One key or layered quantity, for one task. It has either curves or grids.

    Attributes:
        quantity: What it shows.
        task: The task's label, or empty if runs are not split by task.
        x_label: The name of the x axis.
        curves: Those of each group.
        grids: One run is shown at a time, and the first by default.
        notes: What goes under it.
        is_shown: False for a panel of a page that only a search brings up.
    """

    quantity: Layered
    task: str
    x_label: str
    curves: list[GroupCurves]
    grids: list[Grid]
    notes: list[str]
    is_shown: bool


class Layout(NamedTuple):
    """A whole plot.

    Attributes:
        groups: In the order of the legend.
        panels: Key by key, and within a key, task by task.
        view: The axes and the smoothing.
        caption: What the lines and bands are.
        left_out: A sentence on the keys that are not shown, if the user chose none.
        is_thinned: Whether curves may have lost points.
    """

    groups: list[Group]
    panels: list[Panel]
    view: View
    caption: str
    left_out: str
    is_thinned: bool


def lay_out(
    runs: Sequence[LoadedRun],
    view: View,
    *,
    keys: Iterable[Key] | None = None,
    by: str | Iterable[str] | None = None,
    task: str | None = None,
    for_page: bool = False,
) -> Layout:
    """The plot for `plot_runs`' arguments.

    A page's curves are thinned. It has a grid for every run, and with no `keys`, every key.
    """
    known = known_keys(runs)
    if view.x not in {"step", "time", *known}:
        raise KeyError(f"No run has a curve {view.x!r} for the x axis. {suggestion(view.x, known)}")
    if all(run.log.times[0].size and not view.cut(run.log.times)[0].size for run in runs):
        last = max(run.last_step for run in runs)
        raise ValueError(f"No run has a record in the steps {view.steps}. The last is at {last:,}.")
    shown, left_out = _chosen(troubled_first(runs), known, view, keys)
    is_shown = dict.fromkeys(shown, True)
    if for_page and keys is None:
        others = known.difference(*(each.keys for each in shown))
        is_shown |= dict.fromkeys(quantities_in(others), False)

    task = None if task is None else entry_names(runs, [task])[0]
    labelled = _labelled(runs, by, task)
    seeds = {label: groups.by_task(members, task) for label, members in labelled.items()}
    counts = {label: sorted(map(len, of_task.values())) for label, of_task in seeds.items()}
    bands = sum(count > 1 for each in counts.values() for count in each)
    most_points = _most_points(is_shown, len(runs), bands) if for_page else {}

    panels, tasks = [], groups.by_task(runs, task)
    for quantity in is_shown:
        most = most_points.get(quantity)
        x_label = counter_of_copy(quantity.keys[0], known) or view.x_label
        for name, of_task in tasks.items():
            curves: list[GroupCurves] = []
            grids: list[Grid] = []
            if quantity.layers:
                grids, said = _grids(quantity, troubled_first(of_task), view, most)
            else:
                by_label = {label: seeds[label].get(name, []) for label in seeds}
                curves, said = _curves(quantity.name, by_label, view, most)
            said = notes.notes_on_findings(quantity, of_task, view, len(runs) > 1) + said
            title = "" if task is None else groups.label((name,), [task])
            panels.append(Panel(quantity, title, x_label, curves, grids, said, is_shown[quantity]))

    captions = ["interquartile mean and 95% interval"] * bool(bands)
    captions += [f"curves smoothed by {view.smooth:g}"] * bool(view.smooth)
    longest = max(len(view.cut(run.log.times)[0]) for run in runs)
    return Layout(
        [Group(label, labelled[label], _seeds(counts[label])) for label in labelled],
        panels,
        view,
        ", ".join(captions),
        left_out,
        is_thinned=longest > min(most_points.values(), default=longest),
    )


def known_keys(runs: Sequence[LoadedRun]) -> set[str]:
    """The keys of all curves that any of the runs has."""
    return {key for run in runs for key in (*run.log.curves, *run.log.copies)}


def troubled_first(runs: Sequence[LoadedRun]) -> list[LoadedRun]:
    """The runs in the order in which they went wrong, and then the others."""
    return sorted(runs, key=lambda run: run.findings[0].step if run.findings else np.inf)


def _chosen(
    runs: Sequence[LoadedRun], known: set[str], view: View, keys: Iterable[Key] | None
) -> tuple[list[Layered], str]:
    """What is shown, and a sentence on what was left out."""
    if keys is None:
        return default_quantities(runs, known if view.x == "step" else known - {view.x})
    # Each is looked at alone, so that one who names two layers gets their two curves.
    wanted = [keys] if isinstance(keys, str | int) else keys
    return [each for key in wanted for each in quantities_in(keys_under([key], known))], ""


def _most_points(is_shown: Mapping[Layered, bool], runs: int, bands: int) -> dict[Layered, int]:
    """Shares out a page's points: how many each curve may keep, or each row of a grid."""
    weights = {each: _SHOWN_WEIGHT if is_shown[each] else 1 for each in is_shown}
    # A band has four arrays, where a curve has two.
    curves = [runs * len(x.layers) / _CELLS_IN_A_POINT or runs + 2 * bands for x in weights]
    share = _POINTS_IN_A_PAGE / max(1, np.dot(curves, list(weights.values())))
    return {
        each: int(min(max(share, _FEWEST_POINTS) * weight, _MOST_POINTS))
        for each, weight in weights.items()
    }


def _curves(
    key: str, runs_by_label: Mapping[str, list[LoadedRun]], view: View, most: int | None
) -> tuple[list[GroupCurves], list[str]]:
    """The curves and the notes of one panel. Both come from all points, before any thinning."""
    everyone = {id(run): view.curve(run, key) for runs in runs_by_label.values() for run in runs}
    size = 0 if "y" in view.log else max(later_size(y) for _, y in everyone.values())
    thin = functools.partial(view.points_to_keep, most=most)
    curves, said = [], []
    for number, (label, runs) in enumerate(runs_by_label.items()):
        whole = [_split(run, everyone[id(run)], size) for run in runs if everyone[id(run)][0].size]
        drawn = [(seed.run, seed.curve) for seed in whole]
        found = notes.notes_on_curves(key, runs, drawn, view)
        found += notes.notes_on_far_starts([(seed.run, seed.beyond) for seed in whole])
        said += [f"{label}: {note}" if len(everyone) > 1 else note for note in found]
        band = across_seeds([x for _, x in drawn], thin, view.interval) if len(drawn) > 1 else None
        if whole:
            curves.append(GroupCurves(number, [_thinned(seed, thin) for seed in whole], band))
    return curves, said


def _split(run: LoadedRun, curve: Curve, size: float) -> Seed:
    (x, y), far = curve, count_far_starts(curve[1], size)
    return Seed(run, (x[far:], y[far:]), (x[:far], y[:far]))


def _thinned(seed: Seed, thin: Callable[[Curve], np.ndarray | slice]) -> Seed:
    """The points that are kept. The infinite ones among them join those on the edge."""
    kept = thin(seed.curve)
    x, y = (each[kept] for each in seed.curve)
    far_x, far_y = seed.beyond
    return Seed(
        seed.run, (x, y), (np.append(far_x, x[np.isinf(y)]), np.append(far_y, y[np.isinf(y)]))
    )


def _grids(
    quantity: Layered, runs: Sequence[LoadedRun], view: View, most: int | None
) -> tuple[list[Grid], list[str]]:
    """The grids and the notes of one panel. A picture, which has no `most`, shows a single run."""
    columns = min(most or _MOST_COLUMNS, _MOST_COLUMNS)
    each = filter(None, (grid_of_layers(run, quantity, view, columns) for run in runs))
    grids = list(each if most else itertools.islice(each, 1))
    return grids, notes.notes_on_skipped(quantity.keys, runs, view)


def _labelled(
    runs: Sequence[LoadedRun], by: str | Iterable[str] | None, task: str | None
) -> dict[str, list[LoadedRun]]:
    """The runs of each group, by the group's label, in the order of the legend."""
    if by is None and len(runs) == 1:
        return {notes.name_of(runs[0]): list(runs)}
    if by is not None:
        names = entry_names(runs, by)
    else:
        names = groups.swept_entries(runs, task)
        if not names or len({run.experiment for run in runs}) > 1:
            names = [RUN, *names]
    grouped = groups.group_runs(runs, names, task)
    given = list(dict.fromkeys(run.experiment for run in runs))  # names keep the user's order

    def place(group: groups.Group) -> tuple[int, list[tuple[int, object]]]:
        is_named = names[0] == RUN and group[0] in given
        return given.index(group[0]) if is_named else 0, groups.order(group)

    labelled: dict[str, list[LoadedRun]] = {}
    for group in sorted(grouped, key=place):
        label = groups.label(group, names)
        labelled[repr(group) if label in labelled else label] = grouped[group]
    return labelled


def _seeds(counts: Sequence[int]) -> str:
    fewest, most = counts[0], counts[-1]
    return "" if most == 1 else f" ({most if fewest == most else f'{fewest} to {most}'} seeds)"
