"""The names in older pickles of what `MetricsLogger.reduce` returned."""

import sys
import types
from typing import Any

from jaxmetrics.loggers import results
from jaxmetrics.loggers.accumulator import Increment
from jaxmetrics.loggers.exports import Export
from jaxmetrics.loggers.options import metric_for

# They lay in modules under this one, which pickle now finds to be imported already.
for _name in ("handover", "results", "settings", "track"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]

News, Settings = Increment, types.SimpleNamespace


class Handover:
    def __new__(cls, sender: str, serial: int, settings: dict[str, Any], *parts: Any) -> Any:
        metrics = {key: metric_for(**vars(each)) for key, each in settings.items()}
        return Export(sender, serial, metrics, *parts)


class Results(results.Results):
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(state["_flat"]).setdefault("labels", {})
        vars(self).update(_export=state.pop("_handover"), **state)
        self.__class__ = results.Results  # type: ignore[assignment]
