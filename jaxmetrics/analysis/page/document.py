"""Assembles the page."""

import base64
import colorsys
import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from urllib.parse import unquote

import numpy as np

from jaxmetrics._extras import require
from jaxmetrics.analysis.compare.bootstrap import Interval
from jaxmetrics.analysis.load.loading import Runs, load_runs
from jaxmetrics.analysis.load.roles import direction_text, is_lower_better
from jaxmetrics.analysis.load.run import LoadedRun
from jaxmetrics.analysis.page.privacy import redactor
from jaxmetrics.analysis.page.snapshots import Snapshots, snapshots_of
from jaxmetrics.analysis.page.table import columns_of, table_keys
from jaxmetrics.analysis.plot.figures import Out, output_file
from jaxmetrics.analysis.plot.layout import COLOURS, Panel, known_keys, lay_out, troubled_first
from jaxmetrics.analysis.plot.notes import name_of
from jaxmetrics.analysis.plot.view import Steps, View
from jaxmetrics.analysis.status.progress import WORRYING, ranked, summary
from jaxmetrics.analysis.status.watching import status_of_loaded
from jaxmetrics.core.keys import Key, as_key
from jaxmetrics.core.patterns import selects
from jaxmetrics.results.layers import Layered, in_number_order
from jaxmetrics.results.text import printable

_HISTOGRAMS_SHOWN = 6
_GOLDEN_TURN = 0.382  # of the colour wheel, so that no number of such turns comes back to a hue


def to_html(
    runs: Runs,
    *,
    keys: Iterable[Key] | None = None,
    out: Out = None,
    by: str | Iterable[str] | None = None,
    task: str | None = None,
    x: Key = "step",
    smooth: float = 0,
    log: str = "",
    steps: Steps = (None, None),
    interval: Interval = "calibrated",
) -> str:
    """Makes one page with the runs' status and curves, which needs no network. Needs plotly.

    The page has the table of `read_status`, with the config entries in which the runs differ. Runs
    with a problem come first. Under the table are the panels of `plot_runs`, then histograms over
    time and the newest tables, and a search box finds the other keys. Long curves are thinned to
    keep the page small, in a way that keeps their spikes. Secrets and the folders of paths are left
    out. A run that cannot be read gives a warning and is listed in the table.

    Args:
        runs: A folder, a list of them, a dict of them by label, or the frame from `read_runs`. A
            frame holds neither how its runs ended, nor their histograms and tables.
        keys: The keys or patterns to put in the page, each with all that is nested under it. By
            default it has every key, and shows at first those that `plot_runs` would.
        out: A file to save the page to.
        by: The config entry or entries that tell the curves apart, as in `plot_runs`.
        task: A config entry. Each of its values gets panels of its own.
        x: `"step"`, `"time"` for the seconds since each run's first record, or another key.
        smooth: The weight of the past in a moving average of each seed's points, below 1.
        log: The axes to make logarithmic: `"x"`, `"y"` or `"xy"`.
        steps: The first and the last step to draw. Either may be None.
        interval: The kind of the bands, as in `compare`.

    Returns:
        The page's HTML.

    Example:
        >>> with jm.Reporter([jm.writers.Jsonl("runs/shared")]) as reporter:
        ...     for step in range(1, 100):
        ...         reporter.write({"loss": 1 / step}, step)
        >>> page = jm.to_html("runs/shared", log="y", out="runs.html")
        >>> "1 run: 1 finished" in page
        True
    """
    plotly = require("plotly.offline", install="plotly", purpose="An HTML page")
    jinja2 = require("jinja2", install="jinja2", purpose="An HTML page")
    view, file = View(as_key(x), smooth, log, steps, interval), output_file(out)
    everyone = load_runs(runs, keep_unreadable=True)
    readable = load_runs(everyone)
    snapshots = snapshots_of(troubled_first(readable), view)
    if keys is not None:
        keys, snapshots = _share_out(keys, known_keys(readable), snapshots)
    layout = lay_out(readable, view, keys=keys, by=by, task=task, for_page=True)
    panels = layout.panels + _histogram_panels(snapshots, view, is_chosen=keys is not None)
    columns = table_keys(layout)
    rows = ranked(status_of_loaded(everyone), columns)
    numbers = {id(row.run): number for number, row in enumerate(rows)}
    colours = [_colour(number) for number in range(len(layout.groups))]

    redacted = redactor(everyone)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else redacted(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals |= {"id": id, "name_of": lambda run: redacted(name_of(run))}
    page: str = templates.get_template("page.html").render(
        title=_title(everyone),
        summary=summary(rows),
        date=time.strftime("%d %B %Y, %H:%M UTC", time.gmtime()).lstrip("0"),
        rows=rows,
        order=columns and direction_text(columns[0], is_lower_better(columns[0])),
        worrying=WORRYING,
        columns=columns_of(rows, columns),
        numbers=numbers,
        groups={id(run): at for at, group in enumerate(layout.groups) for run in group.runs},
        colours=colours,
        layout=layout,
        panels=panels,
        tables=sorted(snapshots.tables.items()),
        shared_notes=_shared_notes(panels),
        data={
            "log": view.log,
            "colours": colours,
            "panels": [_data(x, view, numbers) for x in panels],
        },
        plotly=plotly.get_plotlyjs(),
    )
    if file is not None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(page, encoding="utf-8")
    return page


def _share_out(
    keys: Iterable[Key], curves: set[str], snapshots: Snapshots
) -> tuple[list[str], Snapshots]:
    """The user's keys that are meant for curves, and the histograms and tables that they choose."""
    wanted = [as_key(key) for key in ([keys] if isinstance(keys, str | int) else keys)]

    def chooses(pattern: str, known: Iterable[str]) -> bool:
        return any(selects(key, pattern) for key in known)

    def is_chosen(key: str) -> bool:
        return any(selects(key, pattern) for pattern in wanted)

    others = [*snapshots.histograms, *snapshots.tables]
    return [x for x in wanted if chooses(x, curves) or not chooses(x, others)], Snapshots(
        {key: grids for key, grids in snapshots.histograms.items() if is_chosen(key)},
        {key: tables for key, tables in snapshots.tables.items() if is_chosen(key)},
    )


def _histogram_panels(snapshots: Snapshots, view: View, *, is_chosen: bool) -> list[Panel]:
    panels: list[Panel] = []
    for key in sorted(snapshots.histograms, key=in_number_order):
        is_shown = is_chosen or len(panels) < _HISTOGRAMS_SHOWN
        grids = snapshots.histograms[key]
        panels.append(Panel(Layered(key, (), ()), "", view.x_label, [], grids, [], is_shown))
    return panels


def _shared_notes(panels: Sequence[Panel]) -> list[str]:
    """The notes that hold for all curves, such as a run that has died. They are shown once."""
    notes = [panel.notes for panel in panels if panel.is_shown and not panel.grids]
    return [x for x in notes[0] if all(x in each for each in notes)] if len(notes) > 1 else []


def _title(runs: list[LoadedRun]) -> str:
    """The name of a lone run, or of the runs' folder. One that the user did not give stays out."""
    if len(runs) == 1:
        return name_of(runs[0])
    if not any(run.source and run.source.name == run.name for run in runs):
        return "Training runs"
    paths = [PurePath(str(run.source.files[0].parent)).parts for run in runs if run.source]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return unquote(["Training runs", *(names[0] for names in shared)][-1])


def _colour(number: int) -> str:
    """The pictures' colours, and then new ones, where a picture would go on with dashes."""
    if number < len(COLOURS):
        return COLOURS[number]
    hue, lightness = (0.75 + (number - len(COLOURS)) * _GOLDEN_TURN) % 1, (0.32, 0.5)[number % 2]
    return "#" + bytes(round(255 * x) for x in colorsys.hls_to_rgb(hue, lightness, 0.65)).hex()


def _data(panel: Panel, view: View, numbers: Mapping[int, int]) -> dict[str, object]:
    """What `page.js` draws. `numbers` has each run's row in the table, by the run's `id`."""
    curves = [
        {
            "group": each.group,
            "band": each.band and _packed(*each.band),
            "opacity": each.seed_opacity,
            "seeds": [[numbers[id(x.run)], *_packed(*x.curve, *x.beyond)] for x in each.seeds],
        }
        for each in panel.curves
    ]
    grids = [
        {
            "run": numbers[id(grid.run)],
            "rows": grid.rows,
            "x": _packed(grid.edges(view), grid.starts, grid.ends),
            "values": _packed(grid.values, form="<f4")[0],
            "scale": grid.scale._asdict(),
        }
        for grid in panel.grids
    ]
    layers = list(map(printable, panel.quantity.keys)) if panel.quantity.layers else []
    return {"curves": curves, "grids": grids, "layers": layers}


def _packed(*arrays: np.ndarray, form: str = "<f8") -> list[str]:
    """Numbers as base64, which is shorter than their digits, and can hold NaN and infinities."""
    with np.errstate(over="ignore"):
        return [base64.b64encode(each.astype(form).tobytes()).decode() for each in arrays]
