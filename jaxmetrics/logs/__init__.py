"""Text and metrics through the standard `logging` module, with the interface of RLog.

The functions here, such as `put` and `info`, act on the logger of the latest `init`.

Results travel as an attribute of a standard `LogRecord`, so that one tree of loggers and handlers
serves both text and numbers. To read the source, start at `logger.py`. `registry.py` sets up the
handlers, and `routing.py` takes each `put` to its metrics, which `jaxmetrics.loggers` keeps.
"""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from jaxmetrics.logs.declarations import Episodic, Rate, Smoothed
from jaxmetrics.logs.handlers import TRACE, TensorboardHandler, WriterHandler
from jaxmetrics.logs.logger import Logger
from jaxmetrics.logs.pickles import PickleHandler
from jaxmetrics.logs.registry import close, getLogger, getRootLogger, init
from jaxmetrics.logs.rlog import (
    AvgMetric,
    EpisodicMetric,
    EWMAvgMetric,
    FPSMetric,
    MaxMetric,
    SumMetric,
    ValueMetric,
)

__all__ = [
    "TRACE",
    "AvgMetric",
    "EWMAvgMetric",
    "Episodic",
    "EpisodicMetric",
    "FPSMetric",
    "Logger",
    "MaxMetric",
    "PickleHandler",
    "Rate",
    "Smoothed",
    "SumMetric",
    "TensorboardHandler",
    "ValueMetric",
    "WriterHandler",
    "addMetrics",
    "add_metrics",
    "close",
    "critical",
    "debug",
    "error",
    "exception",
    "getLogger",
    "getRootLogger",
    "info",
    "init",
    "put",
    "reset",
    "summarize",
    "summary",
    "trace",
    "traceAndLog",
    "trace_and_log",
    "warning",
]

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _shortcut(method: Callable[Concatenate[Logger, _P], _R]) -> Callable[_P, _R]:
    def function(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return method(getLogger(), *args, **kwargs)

    signature = inspect.signature(method)
    function.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])  # type: ignore[attr-defined]
    function.__name__ = function.__qualname__ = method.__name__
    function.__doc__ = f"`Logger.{method.__name__}`, on the logger of the latest `init`."
    return function


def _text(name: str) -> Callable[..., None]:
    def function(msg: object, *args: object, **kwargs: Any) -> None:
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1  # records name the caller's line
        getattr(getLogger(), name)(msg, *args, **kwargs)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Logs text as `logging.{name}` does, on the logger of the latest `init`."
    return function


debug, info, warning = _text("debug"), _text("info"), _text("warning")
error, critical, exception = _text("error"), _text("critical"), _text("exception")

add_metrics, addMetrics = _shortcut(Logger.add_metrics), _shortcut(Logger.addMetrics)
put, reset, trace = _shortcut(Logger.put), _shortcut(Logger.reset), _shortcut(Logger.trace)
summarize = summary = _shortcut(Logger.summarize)
trace_and_log, traceAndLog = _shortcut(Logger.trace_and_log), _shortcut(Logger.traceAndLog)
