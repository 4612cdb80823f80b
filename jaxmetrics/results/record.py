"""What writers receive: the results of one run at one step.

A `Record` shows users its results as four fields: the nested values, and their kinds, edges and
labels by key. Inside the library the four stay together, as a flat dict of `Result`s. `fields_of`
and `flat_of` convert between the two, and nothing else needs to know of both.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Literal, Protocol

import numpy as np

from jaxmetrics.core.keys import FIRST_NONFINITE, flatten, nest
from jaxmetrics.results.kinds import Flat, Kind, Result, infer_kind, values_of

Outcome = Literal["finished", "failed", "interrupted"]
Run = int | str | None
RunId = tuple[Run, tuple[tuple[str, Any], ...]]

SEED = "seed"  # the config entry that comparisons pool over


def run_id(run: Run, run_config: Mapping[str, Any]) -> RunId:
    """What a run is known by: `run`, and its own config's items, sorted and as they compare."""
    if not run_config:
        return run, ()
    return run, tuple(sorted((name, comparable(value)) for name, value in run_config.items()))


def comparable(value: Any) -> Any:
    """One hashable spelling for config values that are equal. This is the only such rule.

    Floats are compared as float32, so that a value is the same whether it was traced or not.
    """
    if isinstance(value, list | tuple):
        return tuple(map(comparable, value))
    return _as_float32(value) if isinstance(value, float) else value


@functools.lru_cache(maxsize=4096)
def _as_float32(value: float) -> float | str:
    with np.errstate(over="ignore"):
        rounded = float(str(np.float32(value)))
    if math.isnan(rounded):
        return "nan"
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e15 else rounded


@dataclasses.dataclass(frozen=True)
class Record:
    """The results of one run at one step. All writers share it, so none may change it.

    >>> record = jm.Record(10, {"eval": {"return": 2.5}}, run_config={"lr": 0.1})
    >>> record.flat(), record.kinds, record.config
    ({'eval/return': 2.5}, {'eval/return': 'scalar'}, {'lr': 0.1})

    Attributes:
        step: The x axis, an exact integer.
        results: Nested dict of Python numbers and NumPy arrays. NaN means no data.
        run: None for a single run, a seed's index, or a name.
        time: Seconds since the Unix epoch.
        kinds: For each slash-separated key, `"scalar"`, `"array"` (one curve per element),
            `"series"` (values along the first axis, oldest first), `"histogram"` (counts along
            the last axis), `"image"`, `"video"` (uint8 `[time, height, width, 1|3|4]`), `"line"`
            (one plot of the values against their index along the last axis), `"confusion"` (a
            square matrix of counts, whose rows are the true classes) or `"table"` (one column of a
            table, whose other columns have the same parent; dashboards show it as text). Kinds
            that are left out are inferred from the values.
        edges: For each histogram, its bin edges. It has one count more than edges: the first
            count is the underflow and the last the overflow.
        origin_step: For a record made by `against=`, whose `step` is on another counter's
            scale, the step of the report that it came from. Otherwise None.
        config: The job's hyper-parameters joined with `run_config`, by slash-separated key. A
            value is None, a bool, a number, a string, or a list of such values.
        run_config: The entries of `config` that tell this run from the others of a sweep; none is
            a list. A run is known by `run` and these, with floats compared as float32.
        labels: For each confusion matrix whose classes have names, those names.
    """

    step: int
    results: dict[str, Any]
    _: dataclasses.KW_ONLY
    run: Run = None
    time: float = 0.0
    kinds: dict[str, Kind] = dataclasses.field(default_factory=dict)
    edges: dict[str, tuple[float, ...]] = dataclasses.field(default_factory=dict)
    origin_step: int | None = None
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    run_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    labels: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        kinds = {
            key: self.kinds.get(key) or infer_kind(value) for key, value in self.flat().items()
        }
        if FIRST_NONFINITE in self.results:  # a place, whose numbers must not become curves
            kinds |= dict.fromkeys(flatten(self.results[FIRST_NONFINITE], FIRST_NONFINITE), "table")
        object.__setattr__(self, "kinds", kinds)
        if self.run_config:
            object.__setattr__(self, "config", self.config | self.run_config)

    def flat(self) -> dict[str, Any]:
        """The results as `{"a/b": value}`, keyed like `kinds`."""
        return flatten(self.results)


def fields_of(flat: Flat) -> dict[str, Any]:
    """The fields `results`, `kinds`, `edges` and `labels` of the record that has these results."""
    values = values_of(flat)
    wrapped = {} if values is flat else {k: x for k, x in flat.items() if type(x) is Result}
    return {
        "results": nest(values),
        "kinds": {key: each.kind for key, each in wrapped.items()},
        "edges": {key: each.edges for key, each in wrapped.items() if each.edges},
        "labels": {key: each.labels for key, each in wrapped.items() if each.labels},
    }


def flat_of(values: dict[str, Any], described: Any) -> Flat:
    """The inverse of `fields_of`: flat values, joined with what `described` says of their keys.

    `described` is a `Record`, or anything else that may have `kinds`, `edges` and `labels`.
    """
    kinds, edges, labels = (getattr(described, name, {}) for name in ("kinds", "edges", "labels"))
    return values | {
        key: Result(values[key], kind, tuple(edges.get(key, ())), tuple(labels.get(key, ())))
        for key, kind in kinds.items()
        if kind != "scalar" and key in values
    }


class Writer(Protocol):
    """A destination for records. A `Reporter` gives each writer a thread of its own.

    Three more methods are optional. `Reporter.flush` calls `flush()`. Just before `close`, the
    `Reporter` calls `set_outcome(outcome)` with how the job ended: `"finished"`, `"failed"` or
    `"interrupted"`. After `"failed"` comes `set_error(kind, message)`, with the name of the
    exception's type and its text, from which secrets have been taken out.

    >>> class Steps:
    ...     def write(self, record): print(record.step)
    ...     def set_outcome(self, outcome): print(outcome)
    ...     def close(self): pass
    >>> with jm.Reporter([Steps()]) as reporter:
    ...     reporter.write({"loss": 0.5}, step=10)
    10
    finished
    """

    def write(self, record: Record) -> None:
        """Stores or shows one record. Calls come in order, from one thread at a time."""

    def close(self) -> None:
        """Writes out whatever is buffered and releases the destination."""
