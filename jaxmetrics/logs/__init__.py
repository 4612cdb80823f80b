"""Text and metrics through the standard `logging` module, with the interface of RLog.

The functions here act on the logger of the latest `init`.
"""

from jaxmetrics.logs.declarations import Episodic, Rate, Smoothed
from jaxmetrics.logs.handlers import TRACE, WriterHandler
from jaxmetrics.logs.logger import Logger
from jaxmetrics.logs.registry import close, getLogger, init
from jaxmetrics.logs.shortcuts import (
    add_metrics,
    critical,
    debug,
    error,
    exception,
    info,
    put,
    reset,
    summarize,
    trace,
    trace_and_log,
    warning,
)

__all__ = [
    "TRACE",
    "Episodic",
    "Logger",
    "Rate",
    "Smoothed",
    "WriterHandler",
    "add_metrics",
    "close",
    "critical",
    "debug",
    "error",
    "exception",
    "getLogger",
    "info",
    "init",
    "put",
    "reset",
    "summarize",
    "trace",
    "trace_and_log",
    "warning",
]
