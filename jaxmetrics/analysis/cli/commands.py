"""What each command does with its parsed options."""

import collections
import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxmetrics.analysis.compare.comparison import compare
from jaxmetrics.analysis.compare.scores import Normalize
from jaxmetrics.analysis.compare.tables import FORMATS
from jaxmetrics.analysis.load.loading import load_runs
from jaxmetrics.analysis.load.run import LoadedRun
from jaxmetrics.analysis.load.selection import Where
from jaxmetrics.analysis.page.document import to_html
from jaxmetrics.analysis.plot.comparison import plot_comparison
from jaxmetrics.analysis.plot.curves import plot_runs
from jaxmetrics.analysis.plot.figures import output_file
from jaxmetrics.analysis.status.watching import Watcher
from jaxmetrics.results.text import printable


def _status(**options: Any) -> None:
    # Only this command needs rich's live display, which is slow to import.
    from jaxmetrics.analysis.status.terminal import follow_status, print_status

    watcher = Watcher(options["runs"], options["step"] or "step", _where(options["where"]))
    show = follow_status if options["follow"] else print_status
    show(watcher, options["keys"], options["lower_is_better"])


def _diagnose(**options: Any) -> None:
    runs = _load(options | {"repeats": "mean"})
    lines = [f"{run.name}: {finding.text}" for run in runs for finding in run.findings]
    print(*map(printable, lines or ["No findings."]), sep="\n")


def _html(out: str, **options: Any) -> None:
    if out == "-":
        sys.stdout.buffer.write(to_html(_load(options), **options).encode())
        return
    output_file(out)
    to_html(_load(options), out=out, **options)
    print(f"Saved {out}")


def _plot(**options: Any) -> None:
    output_file(options["out"])
    plot_runs(_load(options), **options)
    print(f"Saved {options['out']}")


def _compare(**options: Any) -> None:
    pictures = {kind: options[kind] for kind in ("intervals", "profile", "curves") if options[kind]}
    for out in pictures.values():
        output_file(out)
    shared = ("key", "task", "last", "until", "score", "lower_is_better", "interval")
    scoring = {name: options[name] for name in shared}
    scoring |= {"by": options["by"] or ["run"], "normalize": _read_scores(options["normalize"])}
    columns = {name: options[name] for name in ("baseline", "threshold", "all_intervals")}
    if columns["baseline"] and len(columns["baseline"]) == 1:
        (columns["baseline"],) = columns["baseline"]
    runs = _load(options)
    table = compare(runs, **scoring, **columns)
    print(FORMATS[options["format"]](table), end="")
    if options["format"] == "csv":  # which has no place for a remark
        print(printable(str(table.columns.name)), file=sys.stderr)
    for kind, out in pictures.items():
        plot_comparison(runs, kind=kind, out=out, **scoring)  # type: ignore[arg-type]
        print(f"Saved {out}", file=sys.stderr)  # the output holds only the table


COMMANDS: dict[str, Callable[..., None]] = {
    "status": _status,
    "diagnose": _diagnose,
    "html": _html,
    "plot": _plot,
    "compare": _compare,
}


def _load(options: dict[str, Any]) -> list[LoadedRun]:
    """Loads the runs, and takes the options that it has used out of `options`."""
    return load_runs(
        options.pop("runs"),
        step=options.pop("step") or "step",
        repeats=options.pop("repeats"),
        where=_where(options.pop("where")),
        keep_unreadable=True,
    )


def _where(conditions: list[tuple[str, str]]) -> Where:
    where = collections.defaultdict(list)
    for entry, value in conditions:
        where[entry].append(value)
    return where


def _read_scores(given: str | None) -> Normalize:
    """The value of `--normalize`, which is a pair such as `0,-1` or the name of a file."""
    if given is None:
        return None
    with contextlib.suppress(ValueError):
        low, high = map(float, given.strip("()[]").split(","))
        return low, high
    try:
        return json.loads(Path(given).expanduser().read_bytes())
    except FileNotFoundError:
        raise ValueError(
            "--normalize takes two scores, such as 0,500, or a JSON file. "
            f"There is no file {given}."
        ) from None
    except ValueError as error:
        raise ValueError(f'{given} is not JSON like {{"task": [low, high]}}: {error}') from error
