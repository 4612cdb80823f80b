"""The methods of the latest `init`'s logger, as functions."""

from typing import Any

from jaxmetrics.logs.registry import getLogger


def debug(msg: object, *args: object, **kwargs: Any) -> None:
    """Logs text at level DEBUG."""
    getLogger().debug(msg, *args, **_from_caller(kwargs))


def info(msg: object, *args: object, **kwargs: Any) -> None:
    """Logs text at level INFO."""
    getLogger().info(msg, *args, **_from_caller(kwargs))


def warning(msg: object, *args: object, **kwargs: Any) -> None:
    """Logs text at level WARNING."""
    getLogger().warning(msg, *args, **_from_caller(kwargs))


def error(msg: object, *args: object, **kwargs: Any) -> None:
    """Logs text at level ERROR."""
    getLogger().error(msg, *args, **_from_caller(kwargs))


def critical(msg: object, *args: object, **kwargs: Any) -> None:
    """Logs text at level CRITICAL."""
    getLogger().critical(msg, *args, **_from_caller(kwargs))


def exception(msg: object, *args: object, **kwargs: Any) -> None:
    """Logs text at level ERROR, with the exception that is being handled."""
    getLogger().exception(msg, *args, **_from_caller(kwargs))


def trace(step: int, **values: Any) -> None:
    """Writes values at a step to the structured handlers. See `Logger.trace`."""
    getLogger().trace(step, **values)


def add_metrics(declaration: Any) -> None:
    """Declares metrics for `put`. See `Logger.add_metrics`."""
    getLogger().add_metrics(declaration)


def put(**values: Any) -> None:
    """Feeds each value to the metrics that read it. See `Logger.put`."""
    getLogger().put(**values)


def summarize() -> dict[str, Any]:
    """The metrics' results. See `Logger.summarize`."""
    return getLogger().summarize()


def reset() -> None:
    """Clears the metrics that are not `lifetime`. See `Logger.reset`."""
    getLogger().reset()


def trace_and_log(step: int, *, reset: bool = True) -> dict[str, Any]:
    """Traces and logs the summary. See `Logger.trace_and_log`."""
    return getLogger().trace_and_log(step, reset=reset)


def _from_caller(kwargs: dict[str, Any]) -> dict[str, Any]:
    return kwargs | {"stacklevel": kwargs.get("stacklevel", 1) + 1}
