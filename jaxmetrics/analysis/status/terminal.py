"""Prints the status table, once or for as long as the user watches."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from jaxmetrics.analysis.load.loading import cause_of
from jaxmetrics.analysis.load.roles import direction_text, is_lower_better, role_of
from jaxmetrics.analysis.load.selection import keys_under
from jaxmetrics.analysis.plot.default_keys import leading_keys
from jaxmetrics.analysis.status import cells
from jaxmetrics.analysis.status.progress import WORRYING, Status, ranked, summary
from jaxmetrics.analysis.status.watching import Watcher, keys_of
from jaxmetrics.results.text import printable

_LEAST_WAIT = 1.0  # seconds between two looks
_WAIT_PER_SECOND_OF_LOOKING = 4  # so that watching a large sweep leaves its file system in peace
_LONGEST_WAIT = 10.0
_WIDTH_OF_STATE_AND_PACE = 38
_UNLIMITED_WIDTH = 100_000
_COLOURS = {"failed": "red", "stalled": "red", "interrupted": "yellow", "open": "green"}


class Look(NamedTuple):
    """The rows in order, the keys to show, which way the first is better, and what went wrong."""

    rows: list[Status]
    keys: list[str]
    direction: str = ""
    note: str = ""


def print_status(watcher: Watcher, keys: Sequence[str], lower_is_better: bool | None) -> None:
    """Prints the table once. With no `keys`, it shows the first return or accuracy, and loss."""
    rows, console = watcher.look(), _console()
    look = _in_order(rows, _columns(rows, keys), lower_is_better)
    console.print(_report(look, console.width, len(rows), len(rows)))


def follow_status(watcher: Watcher, keys: Sequence[str], lower_is_better: bool | None) -> None:
    """Redraws the table until Ctrl-C. A pipe gets a line for each run that has changed instead."""
    console = _console()
    showing = _redrawing(console) if console.is_interactive else contextlib.nullcontext(_Lines())
    with contextlib.suppress(KeyboardInterrupt), showing as show:
        while True:
            start = time.monotonic()
            show(look_patiently(watcher, keys, lower_is_better))
            wait = _WAIT_PER_SECOND_OF_LOOKING * (time.monotonic() - start)
            time.sleep(min(max(_LEAST_WAIT, wait), _LONGEST_WAIT))


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # a pipe has no width, and its lines must stay whole
        console.width = _UNLIMITED_WIDTH
    return console


def _columns(rows: Sequence[Status], keys: Sequence[str]) -> list[str]:
    """The keys under each one that was asked for, with `loss/mean` ahead of `loss/count`."""
    known = keys_of(rows)
    columns = [column for key in keys for column in sorted(keys_under(key, known), key=role_of)]
    return list(dict.fromkeys(columns)) if keys else leading_keys(known)


def _in_order(rows: Sequence[Status], keys: list[str], lower_is_better: bool | None) -> Look:
    look = Look(ranked(rows, keys, lower_is_better), keys)
    if not keys or len(rows) == 1:
        return look
    direction = direction_text(keys[0], is_lower_better(keys[0], lower_is_better))
    return look._replace(direction=f"Sorted by {direction}")


def look_patiently(watcher: Watcher, keys: Sequence[str], lower_is_better: bool | None) -> Look:
    """Looks once. An error becomes a note, since its cause may pass: the jobs may be in a queue."""
    try:
        rows = watcher.look()
    except (KeyError, OSError, ValueError) as error:
        return Look([], [], note=f"Waiting. {cause_of(error)}")
    columns, note = [] if keys else _columns(rows, keys), ""
    for key in keys:
        try:
            columns += _columns(rows, [key])
        except KeyError as error:
            note = cause_of(error)
    return _in_order(rows, columns, lower_is_better)._replace(note=note)


@contextlib.contextmanager
def _redrawing(console: Console) -> Iterator[Callable[[Look], None]]:
    with Live(console=console, auto_refresh=False) as live:
        yield lambda look: live.update(screenful(look, console), refresh=True)


class _Lines:
    """Prints what has changed since the last look."""

    def __init__(self) -> None:
        self._seen: dict[str | None, object] = {}

    def __call__(self, look: Look) -> None:
        if self._is_new(None, look.note) and look.note:
            print(printable(look.note), flush=True)
        for row in look.rows:
            values = [f"{key}={cells.value(row, key)}" for key in look.keys if key in row.values]
            if self._is_new(row.run.name, (row.state, row.step, row.problem, values)):
                pace = [f"step {cells.step(row)}"]
                pace += [f"{cells.speed(row)} steps/s"] * math.isfinite(row.steps_per_second)
                words = filter(None, [row.run.name, row.state, *pace, *values, row.problem])
                print(printable("  ".join(words)), flush=True)

    def _is_new(self, name: str | None, content: object) -> bool:
        before, self._seen[name] = self._seen.get(name), content
        return before != content


def screenful(look: Look, console: Console) -> RenderableType:
    """As much of the report as fits the screen, since what has scrolled off cannot be redrawn."""
    room = console.height - 1  # the cursor takes a line
    rows = min(len(look.rows), room)
    while True:
        report = _report(look, console.width, rows, most_problems=max(1, rows // 3))
        lines = len(console.render_lines(report))
        if lines <= room or rows <= 1:
            return report
        rows = max(1, rows * room // lines)


def _report(look: Look, width: int, most_rows: int, most_problems: int) -> RenderableType:
    """The table, with the problems under it, where they have the whole width."""
    if not look.rows:
        return Text(printable(look.note))
    rows, troubled = look.rows[:most_rows], [row for row in look.rows if row.problem]
    hidden = len(look.rows) - len(rows)
    lines = [(f"... and {hidden:,} more", "dim")] * bool(hidden)
    lines += [(look.direction, "dim")] * bool(look.direction)
    lines += [(summary(look.rows), "bold")]
    lines += [(f"{row.run.name}: {row.problem}", "red") for row in troubled[:most_problems]]
    lines += [(look.note, "yellow")] * bool(look.note)
    texts = (Text(printable(line), style) for line, style in lines)
    return Group(_table(rows, look.keys, width), *texts)


def _table(rows: Sequence[Status], keys: Sequence[str], width: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    # In a narrow terminal, names are folded, keys break at their slashes, and numbers stay whole.
    wanted = max(len(row.run.name) for row in rows) + sum(len(key) + 2 for key in keys)
    slash = "/" if wanted + _WIDTH_OF_STATE_AND_PACE <= width else "/\n"
    table.add_column("run", overflow="fold")
    table.add_column("state", no_wrap=True)
    for heading in ("step", "steps/s", "silent"):
        table.add_column(heading, justify="right", no_wrap=True)
    for key in keys:
        table.add_column(printable(key).replace("/", slash), justify="right", overflow="fold")
    for row in rows:
        is_bad = row.problem or row.state in WORRYING
        table.add_row(
            Text(printable(row.run.name), "red" if is_bad else ""),
            Text(row.state, _COLOURS.get(row.state, "")),
            *(cell(row) for cell in (cells.step, cells.speed, cells.silence)),
            *(cells.value(row, key) for key in keys),
        )
    return table
