"""A logged key's settings, from the options in either of RLlib's spellings."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.recipe import Recipe

_EMA_COEFF = 0.01
_PERCENTILES = (0.0, 50.0, 75.0, 90.0, 95.0, 99.0, 100.0)
_NAMES = ("mean", "ema", "sum", "min", "max", "percentiles", "item", "item_series")
_STATISTICS: dict[str | None, str] = {name: name for name in _NAMES}
_STATISTICS |= {"lifetime_sum": "sum", None: "series"}


class Options(TypedDict, total=False):
    """The keyword arguments that say how a key is reduced."""

    reduce: str | None
    window: int | float | None
    ema_coeff: float | None
    clear_on_reduce: bool | None
    with_throughput: bool
    percentiles: Sequence[float] | bool | None


@dataclasses.dataclass(frozen=True)
class Settings:
    """Equal for keys that can be merged.

    Attributes:
        statistic: One of `_STATISTICS`' values, `"ratio"`, or `"device"` with a `recipe`.
        throughput: `"lifetime"` adds the rate since the last restore to that of the interval.
    """

    statistic: str
    clear: bool = False
    window: int | None = None
    ema_coeff: float | None = None
    percentiles: tuple[float, ...] = ()
    recipe: Recipe | None = None
    throughput: Literal["interval", "lifetime"] | None = dataclasses.field(
        default=None, compare=False
    )

    @property
    def is_total(self) -> bool:
        return self.statistic == "sum" and self.window is None

    def __str__(self) -> str:
        if self.recipe is not None:
            replicated = "replicated " * self.recipe.replicated
            return f"a {replicated}{self.recipe.dtype} {self.recipe.metric!r} from log_metrics"
        shown = {name: getattr(self, name) for name in ("window", "ema_coeff", "percentiles")}
        shown = {name: value for name, value in shown.items() if value}
        listed = [f"{name}={value}" for name, value in shown.items()]
        listed += ["with_throughput=True"] if self.throughput else []
        return f"{self.statistic} ({', '.join([*listed, f'clear_on_reduce={self.clear}'])})"


def parse(key: str, options: Options) -> Settings:
    """Checks the options and fills in the defaults."""
    for name in options.keys() - Options.__optional_keys__:
        hint = keys.suggestion(name, Options.__optional_keys__)
        raise TypeError(f"Key {key!r} got the unknown option {name!r}. {hint}")

    def refuse(problem: str) -> ValueError:
        given = ", ".join(f"{name}={value!r}" for name, value in options.items())
        return ValueError(f"Key {key!r} got {given}. {problem}")

    reduce, window = options.get("reduce", "mean"), options.get("window")
    if not isinstance(reduce, str | None) or reduce not in _STATISTICS:
        raise refuse(f"Pass one of {', '.join(map(repr, _STATISTICS))} as reduce.")
    statistic = _STATISTICS[reduce]
    if statistic == "mean" and window is None:
        statistic = "ema"

    size = None if window is None or window == math.inf else window
    if size is not None and not (isinstance(size, numbers.Real) and size >= 1 and size % 1 == 0):
        raise refuse("Pass a window of at least 1 whole value, or float('inf') for all of them.")
    if size is not None and reduce in ("ema", "lifetime_sum", "item"):
        raise refuse(f"reduce={reduce!r} has no window. Leave out one of the two.")

    percentiles, wanted = (), options.get("percentiles")
    if statistic == "percentiles" or (wanted is not None and wanted is not False):
        if options.get("reduce") not in (None, "percentiles"):
            raise refuse("Percentiles need reduce='percentiles', or no reduce at all.")
        statistic, percentiles = "percentiles", _percentiles(wanted)
        if not percentiles:
            raise refuse("Pass distinct percentiles from 0 to 100, such as [50, 99].")

    coeff = options.get("ema_coeff")
    if statistic == "ema":
        coeff = _EMA_COEFF if coeff is None else coeff
        if not (isinstance(coeff, numbers.Real) and 0 < coeff <= 1):
            raise refuse("Pass an ema_coeff above 0 and at most 1: the newest value's weight.")
    elif coeff is not None:
        raise refuse("Only a mean with no window is an EMA. Leave out ema_coeff.")

    if (clear := options.get("clear_on_reduce")) is None:
        clear = reduce in ("item", "item_series", "percentiles")
    if clear and reduce == "lifetime_sum":
        raise refuse("A lifetime sum is never cleared. Pass reduce='sum'.")
    grows = size is None and statistic in ("series", "item_series", "percentiles")
    settings = Settings(
        statistic,
        bool(clear or grows),
        None if size is None else int(size),
        None if coeff is None else float(coeff),
        percentiles,
    )
    if not options.get("with_throughput"):
        return settings
    if not settings.is_total:
        raise refuse("Only a sum with no window has a throughput. Pass reduce='sum'.")
    return dataclasses.replace(
        settings, throughput="lifetime" if reduce == "lifetime_sum" else "interval"
    )


def _percentiles(wanted: Any) -> Any:
    """The percentiles as floats, or none if they are not valid."""
    if wanted is None or isinstance(wanted, bool):
        return _PERCENTILES
    listed = np.ravel(wanted).tolist()
    valid = all(isinstance(each, int | float) and 0 <= each <= 100 for each in listed)
    return tuple(map(float, listed)) if valid and len(set(listed)) == len(listed) else ()
