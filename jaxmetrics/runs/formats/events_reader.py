"""Reads every scalar of any tool's TensorBoard event files, and keeps nothing else in memory.

TensorBoard's own loaders keep a sample of the points, and stop at damage without a word.
"""

import collections
from typing import Any

import numpy as np

from jaxmetrics.core.keys import FIRST_NONFINITE
from jaxmetrics.runs.formats import events
from jaxmetrics.runs.logs import Column, Log, Records
from jaxmetrics.runs.storage import Location


class EventsReader:
    """A `Reader` of the event files of one folder, which must be fed oldest first."""

    def __init__(self) -> None:
        self.can_go_on = True
        self._to_array = events.required("tensorboard.util.tensor_util").make_ndarray
        self._files: dict[Location, events.Frames] = {}
        self._plugins: dict[str, str] = {}  # a tag may name its plugin only the first time
        self._has_given_records = False
        self._records = Records()
        self._restarts: list[tuple[int, int]] = []  # how many records came before, and the step

    def feed(self, log: Location, data: bytes) -> None:
        if log not in self._files:
            self._files[log] = events.Frames(log)
        steps: list[int] = []
        times, is_copy, places = [], [], []
        positions, numbers = collections.defaultdict(list), collections.defaultdict(list)
        for _, event, origin_step in self._files[log].events(data):
            values = event.summary.value
            if values and not values[0].tag.startswith("_hparams_"):
                for value in values:
                    if (number := self._number_in(value)) is not None:
                        positions[value.tag].append(len(steps))
                        numbers[value.tag].append(number)
                    elif value.tag == FIRST_NONFINITE:
                        places.append((len(steps), events.text_in(value)))
                steps.append(event.step)
                times.append(event.wall_time)
                is_copy.append(origin_step is not None)
            elif event.session_log.status == event.session_log.START:
                self._restarts.append((len(self._records.steps) + len(steps), event.step))
                self.can_go_on &= not self._has_given_records
        columns = (Column(tag, np.array(positions[tag]), np.array(numbers[tag])) for tag in numbers)
        self._records.add(steps, columns, times, is_copy, places)

    def take(self, *, at_end: bool) -> Log:
        records, self._records = self._records, Records()
        self._has_given_records |= bool(records.steps)
        steps, stays = np.array(records.steps), np.ones(len(records.steps), bool)
        while self._restarts:  # `purge_step` hides the earlier records from its step on
            count, step = self._restarts.pop()
            stays[:count] &= steps[:count] < step
        return records.log(stays=stays)

    def _number_in(self, value: Any) -> float | None:
        if value.HasField("simple_value"):
            return value.simple_value
        plugin = self._plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name)
        if not value.HasField("tensor") or plugin not in ("", "scalars"):
            return None
        array = self._to_array(value.tensor)
        return array.item() if array.size == 1 and array.dtype.kind not in "OSUc" else None
