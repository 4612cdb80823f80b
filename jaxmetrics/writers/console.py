"""The console writer."""

import collections
import math
import numbers
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

from jaxmetrics.core.keys import DROPPED, NONFINITE, Key, as_key
from jaxmetrics.core.record import Record
from jaxmetrics.writers import console_text
from jaxmetrics.writers.folders import run_name
from jaxmetrics.writers.results import is_selected, results_of

if TYPE_CHECKING:
    from jaxmetrics.writers.console_table import LiveTable

_WARNINGS = {
    NONFINITE: "warning: skipped non-finite or out-of-range values",
    DROPPED: "warning: a full window dropped values",
}
_MOST_KEYS_IN_WARNING = 8


class Console:
    """Shows results: on a terminal as a table that updates in place, elsewhere as plain lines.

    It also warns of values that were skipped as non-finite or dropped by a full window.

    Args:
        total: The last step. It adds a progress bar, or to plain lines a percentage.
        keys: The keys to show, each with all that is nested under it. By default all.
        file: The stream to write to. By default standard output.
    """

    def __init__(
        self,
        *,
        total: int | None = None,
        keys: Iterable[Key] | None = None,
        file: TextIO | None = None,
    ) -> None:
        if total is not None and not (isinstance(total, numbers.Real) and 1 <= total < math.inf):
            raise ValueError(f"total must be the last step, at least 1, but got {total!r}.")
        self._total = None if total is None else int(total)
        keys = [keys] if isinstance(keys, str) else keys
        self._keys = None if keys is None else [as_key(key) for key in keys]
        self._file = file
        self._table: LiveTable | None = None
        self._totals = {name: collections.Counter[str]() for name in _WARNINGS}

    def write(self, record: Record) -> None:
        """Shows the record, unless it only repeats another on the scale of `against=`."""
        if record.origin_step is not None:
            return
        cells = {}
        counts = {name: collections.Counter[str]() for name in _WARNINGS}
        for result in results_of(record):
            head, _, rest = result.key.partition("/")
            if head in counts and rest and result.kind in ("scalar", "array"):
                counts[head][rest] += console_text.total(result.value)
            elif self._keys is None or any(is_selected(result.key, key) for key in self._keys):
                cells[result.key] = console_text.describe(result)
        for name, new in counts.items():
            self._totals[name] += new
        file = self._file or sys.stdout
        if table := self._table or self._start_table(file):
            table.show(record, cells, _warnings(self._totals, " so far"))
        else:
            self._print(file, record, cells, _warnings(counts, "").values())

    def close(self) -> None:
        """Leaves the last table on the screen."""
        table, self._table = self._table, None
        if table is not None:
            table.close()

    def _start_table(self, file: TextIO) -> "LiveTable | None":
        if file.isatty():
            from jaxmetrics.writers.console_table import LiveTable

            table = LiveTable(file, self._total)
            self._table = table if table.can_redraw else None
        return self._table

    def _print(
        self, file: TextIO, record: Record, cells: dict[str, str], warnings: Iterable[str]
    ) -> None:
        start = f"step {record.step:,}"
        if self._total is not None:
            start += f" ({100 * record.step // self._total}%)"
        if record.run is not None:
            start = f"{run_name(record.run)}  {start}"
        results = "  ".join(f"{key}={text}" for key, text in cells.items())
        lines = [
            console_text.printable(f"{start}  {text}") for text in (results, *warnings) if text
        ]
        # A log that is not UTF-8 should get an escaped key, not an exception.
        encoding = getattr(file, "encoding", None) or "utf-8"
        text = "".join(f"{line}\n" for line in lines)
        file.write(text.encode(encoding, "backslashreplace").decode(encoding))
        file.flush()


def _warnings(counts: dict[str, collections.Counter[str]], when: str) -> dict[str, str]:
    warnings = {}
    for name, by_key in counts.items():
        listed = [f"{key} ({count:,})" for key, count in by_key.most_common() if count]
        if len(listed) > _MOST_KEYS_IN_WARNING:
            listed[_MOST_KEYS_IN_WARNING:] = [f"{len(listed) - _MOST_KEYS_IN_WARNING} more keys"]
        if listed:
            warnings[name] = console_text.printable(f"{_WARNINGS[name]}{when}: {', '.join(listed)}")
    return warnings
