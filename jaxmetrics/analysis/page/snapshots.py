"""The results that only the page shows: histograms over time, and the newest tables."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxmetrics.analysis.load.run import LoadedRun
from jaxmetrics.analysis.plot.grids import Grid, Scale
from jaxmetrics.analysis.plot.view import View
from jaxmetrics.core.keys import FIRST_NONFINITE, is_under
from jaxmetrics.results.kinds import Result
from jaxmetrics.results.text import number_text
from jaxmetrics.results.writable import indexed, table_and_heading, table_rows
from jaxmetrics.runs.reading import results_in

_MOST_REPORTS = 150  # of each run, evenly spaced
_MOST_CELLS = 200_000  # of all histograms, which is 1 MB
_FEWEST_COLUMNS = 10
_MOST_BINS = 60  # if they have to be made anew
_MOST_ROWS = 50


class Table(NamedTuple):
    """A run's newest table, such as that of a `Top`. The first row has the headings."""

    run: LoadedRun
    step: int
    rows: list[list[str]]


class Snapshots(NamedTuple):
    """By key, a grid of bins or a table for each run that has it."""

    histograms: dict[str, list[Grid]]
    tables: dict[str, list[Table]]


def snapshots_of(runs: Sequence[LoadedRun], view: View) -> Snapshots:
    """The histograms and tables of those runs whose logs keep them, in the chosen steps."""
    found = Snapshots(collections.defaultdict(list), collections.defaultdict(list))
    for run in runs:
        histograms: dict[str, dict[int, Result]] = collections.defaultdict(dict)
        tables: dict[str, dict[int, dict[str, np.ndarray]]] = collections.defaultdict(dict)
        kinds = ("histogram", "table")
        sample = results_in(run.source, kinds, _MOST_REPORTS, view.holds) if run.source else ()
        for step, key, result in sample:
            if is_under(key, FIRST_NONFINITE):
                continue
            if result.kind == "table":
                table, name = table_and_heading(key, result)
                tables[table].setdefault(step, {})[name] = np.atleast_1d(result.value)
            else:
                for index in np.ndindex(result.value.shape[:-1]):
                    part = result._replace(value=result.value[index])
                    histograms[indexed(key, index)][step] = part
        cells = _MOST_CELLS // len(runs) // max(1, len(histograms))
        for key, by_step in histograms.items():
            if grid := _grid_of_bins(run, key, by_step, view, cells):
                found.histograms[key].append(grid)
        for key, newest in tables.items():
            found.tables[key].append(Table(run, max(newest), _rows(newest[max(newest)])))
    return found


def _grid_of_bins(
    run: LoadedRun, key: str, by_step: dict[int, Result], view: View, cells: int
) -> Grid | None:
    """The share of each report's values in each bin, with rows for under- and overflow."""
    steps = np.array(sorted(by_step))
    results = [by_step[step] for step in steps]
    edges = np.array(results[0].edges)
    if any(result.edges != results[0].edges for result in results):  # as those of raw values do
        everyone = np.concatenate([result.edges for result in results])
        edges = np.linspace(everyone.min(), everyone.max(), _MOST_BINS + 1)
    below = np.array([np.interp(edges, x.edges, np.cumsum(x.value[:-1])) for x in results])
    totals = np.array([[result.value.sum()] for result in results])
    shares = np.diff(below, prepend=0, append=totals) / np.where(totals > 0, totals, np.nan)
    x, shares = view.placed(run, key, (steps, shares.T))
    if not x.size or not (shares > 0).any():
        return None
    texts = [f"{edge:.4g}" for edge in edges]
    rows = [f"below {texts[0]}", *map("{} to {}".format, texts, texts[1:]), f"above {texts[-1]}"]
    first, last = np.flatnonzero((shares > 0).any(axis=1))[[0, -1]]
    count = min(len(x), max(_FEWEST_COLUMNS, cells // (last + 1 - first)))
    kept = np.linspace(0, len(x) - 1, count).round().astype(int)
    shares = shares[first : last + 1, kept]
    return Grid(
        run,
        rows[first : last + 1],
        x[kept],
        x[kept],
        shares,
        Scale(0, np.nanmax(shares, initial=1e-9)),
    )


def _rows(columns: dict[str, np.ndarray]) -> list[list[str]]:
    """Ids keep every digit."""
    rows = table_rows(columns, lambda x: number_text(x) if isinstance(x, float) else str(x))
    if len(rows) > _MOST_ROWS + 1:
        rows[_MOST_ROWS + 1 :] = [[f"and {len(rows) - _MOST_ROWS - 1:,} more"]]
    return rows
