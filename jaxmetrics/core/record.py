"""What writers receive: results at one step, with a hint on how to show each."""

import dataclasses
from typing import Any, Literal, Protocol

import numpy as np

from jaxmetrics.core.keys import flatten

Kind = Literal["scalar", "array", "series", "histogram", "image"]

_MOST_CURVES = 64  # a larger grid of numbers reads better as a picture


def infer_kind(value: Any) -> Kind:
    """The kind of a value that came without one."""
    if isinstance(value, list | tuple):
        return "series"
    shape = np.shape(value)
    if not shape:
        return "scalar"
    drawable = len(shape) == 2 or (len(shape) == 3 and shape[-1] in (1, 3, 4))
    return "image" if drawable and np.size(value) > _MOST_CURVES else "array"


@dataclasses.dataclass(frozen=True)
class Record:
    """The results of one run at one step.

    Attributes:
        step: The x axis, an exact integer.
        results: Nested dict of Python numbers and NumPy arrays. NaN means no data.
        run: None for a single run, a seed's index, or a name.
        time: Seconds since the Unix epoch.
        kinds: For each slash-separated key, `"scalar"`, `"array"` (one curve per element),
            `"series"` (values along the first axis, oldest first), `"histogram"` (counts along
            the last axis) or `"image"`. Kinds that are left out are inferred from the values.
        edges: For each histogram, its bin edges. It has one count more than edges: the first
            count is the underflow and the last the overflow.
        origin_step: For a record made by `against=`, whose `step` is on another counter's
            scale, the step of the report that it came from. Otherwise None.
    """

    step: int
    results: dict[str, Any]
    _: dataclasses.KW_ONLY
    run: int | str | None = None
    time: float = 0.0
    kinds: dict[str, Kind] = dataclasses.field(default_factory=dict)
    edges: dict[str, tuple[float, ...]] = dataclasses.field(default_factory=dict)
    origin_step: int | None = None

    def __post_init__(self) -> None:
        kinds = {
            key: self.kinds.get(key) or infer_kind(value) for key, value in self.flat().items()
        }
        object.__setattr__(self, "kinds", kinds)

    def flat(self) -> dict[str, Any]:
        """The results as `{"a/b": value}`, keyed like `kinds`."""
        return flatten(self.results)


class Writer(Protocol):
    """A destination for records. If it also has `flush()`, `Reporter.flush` calls that."""

    def write(self, record: Record) -> None:
        """Stores or shows one record. Calls come in order, from one thread at a time."""

    def close(self) -> None:
        """Writes out whatever is buffered and releases the destination."""
