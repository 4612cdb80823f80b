"""Draws learning curves from the logs of the `Jsonl` writer."""

import math
import os
import textwrap
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmetrics.analysis.curves import Folders, load_runs
from jaxmetrics.analysis.runs import Curves
from jaxmetrics.analysis.seeds import across_seeds
from jaxmetrics.core.keys import NONFINITE, Key, as_key, join, suggestion
from jaxmetrics.writers.entries import is_selected
from jaxmetrics.writers.packages import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS = 24  # unless keys are given
_PANEL_INCHES = (4.2, 3.0)
_FEW_POINTS = 20  # so few are marked, and a single one would not show otherwise
_COLOURS = 10
_DASHES = ("-", "--", ":", "-.")
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot_runs(
    runs: Folders,
    *,
    keys: Iterable[Key] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> "Figure":
    """Draws a panel for each key, with a curve for each run. Needs matplotlib.

    A folder of `seed_<n>` subfolders is one run, drawn as the seeds' interquartile mean with a 95%
    bootstrap interval.

    Args:
        runs: A folder that `Jsonl` wrote to, a list of them, or a dict of them by label.
        keys: The keys to draw, each with all that is nested under it. By default the first 24
            curves, without those made by `against=`.
        out: A file to save the picture to. Its suffix sets the format.

    Returns:
        The matplotlib figure.
    """
    figures = require("matplotlib.figure", install="matplotlib", purpose="Plotting")
    loaded = load_runs(runs)
    known = {key for seeds in loaded.values() for seed in seeds for key in seed}
    chosen = _choose(known, keys)
    columns = len(chosen) if len(chosen) <= 3 else min(4, math.ceil(math.sqrt(len(chosen))))
    rows = math.ceil(len(chosen) / columns)
    width, height = _PANEL_INCHES
    size = max(6.0, columns * width), rows * height + 0.25 * (1 + len(loaded))
    figure = figures.Figure(figsize=size, dpi=120, layout="constrained")
    for number, key in enumerate(chosen, 1):
        _panel(figure.add_subplot(rows, columns, number), key, loaded, _counter(key, known))
    _legend(figure, loaded)
    if out is not None:
        path = Path(out).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, format=path.suffix[1:] or "png")
    return figure


def _choose(known: set[str], keys: Iterable[Key] | None) -> list[str]:
    if keys is None:
        chosen = sorted(key for key in known if _is_drawn_by_default(key, known))
        if len(chosen) > _MOST_PANELS:
            warnings.warn(
                f"Only the first {_MOST_PANELS} of {len(chosen)} curves are drawn. "
                "Choose others with keys= or --key.",
                stacklevel=3,
            )
        chosen = chosen[:_MOST_PANELS]
    else:
        chosen = []
        for wanted in map(as_key, [keys] if isinstance(keys, str) else keys):
            if not (found := sorted(key for key in known if is_selected(key, wanted))):
                raise KeyError(
                    f"No run has a curve {wanted!r}. {suggestion(wanted, known)} "
                    "Images, histograms and series are not plotted."
                )
            chosen += found
    if not chosen:
        raise ValueError("There is nothing to plot: no key with numbers was logged or chosen.")
    return list(dict.fromkeys(chosen))


def _is_drawn_by_default(key: str, known: set[str]) -> bool:
    # Skipped values are noted in their metric's panel. One that was never finite has no panel.
    if is_selected(key, NONFINITE):
        return not any(is_selected(other, key.partition("/")[2]) for other in known)
    return _counter(key, known) is None


def _counter(key: str, known: set[str]) -> str | None:
    """The x axis of a copy made by `against=`. A key such as `vs_random/wins` is no such copy."""
    parts = key.removeprefix("vs_").split("/") if key.startswith("vs_") else []
    for cut in range(1, len(parts)):
        counter, original = join(*parts[:cut]), join(*parts[cut:])
        if original in known and any(f"/{other}".endswith(f"/{counter}") for other in known):
            return counter
    return None


def _panel(axes: "Axes", key: str, runs: dict[str, list[Curves]], counter: str | None) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    notes = []
    for number, (label, seeds) in enumerate(runs.items()):
        curves = [seed[key] for seed in seeds if key in seed]
        if curves:
            _draw(axes, curves, _style(number))
        if 0 < len(curves) < len(seeds):
            notes.append(f"{label}: only {len(curves)} of {len(seeds)} seeds have this key")
        if skipped := sum(_skipped(seed, key) for seed in seeds):
            notes.append(f"{label}: {skipped:,} non-finite values skipped")
    axes.set_title(textwrap.fill(key, 40), fontsize=11, **_LITERAL)
    axes.text(
        0.02, 0.02, "\n".join(notes), transform=axes.transAxes, color="darkred", size=8, **_LITERAL
    )
    axes.set_xlabel(counter or "step", **_LITERAL)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _draw(axes: "Axes", curves: list[tuple[np.ndarray, np.ndarray]], style: dict[str, Any]) -> None:
    colour = style["color"]
    if len(curves) == 1:
        axes.plot(*curves[0], marker=_marker(curves[0][0]), **style)
    else:
        band = across_seeds(curves)
        axes.plot(band.steps, band.middle, marker=_marker(band.steps), **style)
        axes.fill_between(band.steps, band.low, band.high, color=colour, alpha=0.2, linewidth=0)
        # The seeds themselves show what the band hides: an outlier, or a run that went on longer.
        for steps, values in curves:
            axes.plot(steps, values, marker=_marker(steps), color=colour, alpha=0.25, linewidth=0.5)
    for steps, values in curves:
        for infinity, edge, marker in ((np.inf, 1, "^"), (-np.inf, 0, "v")):
            if len(at := steps[values == infinity]):
                edges, place = np.full(len(at), edge), axes.get_xaxis_transform()
                axes.plot(at, edges, marker, color=colour, transform=place, clip_on=False)


def _legend(figure: "Figure", runs: dict[str, list[Curves]]) -> None:
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], **_style(number)) for number in range(len(runs))]
    # Labels are set afterwards, since matplotlib may hide one that starts with an underscore.
    legend = figure.legend(handles, ["run"] * len(runs), loc="outside lower center", frameon=False)
    for text, (label, seeds) in zip(legend.get_texts(), runs.items(), strict=True):
        summary = f" ({len(seeds)} seeds: interquartile mean, 95% interval)"
        text.set(text=label + (summary if len(seeds) > 1 else ""), **_LITERAL)


def _skipped(curves: Curves, key: str) -> int:
    """The count for a key, or for its metric if the key is a part such as `mean`."""
    while key and join(NONFINITE, key) not in curves:
        key = key.rpartition("/")[0]
    return int(curves[join(NONFINITE, key)][1].sum()) if key else 0


def _style(number: int) -> dict[str, Any]:
    dashes = _DASHES[number // _COLOURS % len(_DASHES)]
    return {"color": f"C{number % _COLOURS}", "linestyle": dashes, "linewidth": 1.6}


def _marker(steps: np.ndarray) -> str:
    return "." if len(steps) <= _FEW_POINTS else ""
