"""About how many bytes results hold, which is what bounds the queues."""

import collections
import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxmetrics.results.kinds import Result
from jaxmetrics.results.record import Record

_RECORD, _KEY, _FLOAT, _CONFIG_ENTRY = 1000, 200, 24, 40  # for Python's own objects


def of_record(record: Record) -> int:
    joined_config = _CONFIG_ENTRY * len(record.config) if record.run_config else 0
    return _RECORD + of_value(record.results) + joined_config


def of_readings(readings: Any, records: int) -> int:
    """The size of the records that readings will become, in which each number takes 8 bytes."""
    return (
        sum(8 * leaf.size + _KEY * records for leaf in jax.tree.leaves(readings))
        + _RECORD * records
    )


def of_value(value: Any) -> int:
    if isinstance(value, int | float | str):
        return sys.getsizeof(value)
    if type(value) is Result:
        return of_value(value.value)
    if isinstance(value, Mapping):
        others = [item for item in value.values() if type(item) is not float]
        return _KEY * len(value) + _FLOAT * (len(value) - len(others)) + sum(map(of_value, others))
    if isinstance(value, list | tuple | collections.deque):
        return sys.getsizeof(value) + sum(map(of_value, value))
    if isinstance(value, np.ndarray | jax.Array):
        return value.nbytes
    with contextlib.suppress(Exception):  # such as a Pillow image, whose pixels Python cannot see
        return max(np.asarray(value).nbytes, sys.getsizeof(value))
    return sys.getsizeof(value)
