"""`Logger`: a standard logger that also traces and accumulates metrics."""

import logging
import logging.handlers
import operator
import time
from typing import Any

from jaxmetrics.core import keys
from jaxmetrics.loggers.values import refuse_tracer
from jaxmetrics.logs.handlers import TRACE, Traced, TraceHandler
from jaxmetrics.logs.rlog import NamedMetric
from jaxmetrics.logs.routing import Router
from jaxmetrics.reporting import host_values
from jaxmetrics.results.kinds import Result, value_of, values_of, with_no_data_marked
from jaxmetrics.results.record import Record, fields_of
from jaxmetrics.results.text import printable
from jaxmetrics.results.writable import results_of
from jaxmetrics.writers.render.text import describe


class Logger(logging.LoggerAdapter):
    """What `init` and `getLogger` return. It has the methods of `logging.Logger` too.

    >>> from jaxmetrics import logs
    >>> log = logs.getLogger("example")
    >>> log.add_metrics({"best": jm.From("reward", jm.Max())})
    >>> log.put(reward=0.1)
    >>> log.summarize()
    {'best': 0.1}

    Attributes:
        logger: The standard logger of the same name.
    """

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__(logger)
        self._router = Router()
        self._flat_keys: set[str] = set()  # those from `addMetrics`
        # `**summary` passes only values on, so its histograms and series are known by identity.
        self._summarized: dict[int, Result] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("logger"), name)

    def isEnabledFor(self, level: int) -> bool:
        """As for the standard logger, but another library's `dictConfig` cannot disable this."""
        self.logger.disabled = False
        return self.logger.isEnabledFor(level)

    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        return msg, kwargs  # the base class would drop the caller's `extra`

    def trace(self, /, step: int | str, **values: Any) -> None:
        """Writes values at a step to the structured handlers, and not to the console or `log.log`.

        This waits for JAX arrays. If a handler fails, the others still write, and then it raises.
        No logger's level stops a trace, and one that no handler would take raises. As in RLog, a
        string alone is logged as text at the level `TRACE`.
        """
        if isinstance(step, str) and not values:
            self.log(TRACE, step)
        else:
            self._require_handler()
            self._emit(self._record(step, values))

    def add_metrics(self, declaration: Any) -> None:
        """Declares a nested dict of metrics for `put`. A key declared again starts afresh."""
        self._router.declare(declaration, {})
        if self._flat_keys:
            self._flat_keys -= keys.flatten(declaration).keys()

    def addMetrics(self, *metrics: Any) -> None:
        """Declares RLog's metrics, such as `SumMetric`. A name with `/` is not nested."""
        listed = [
            x for each in metrics for x in (each if isinstance(each, list | tuple) else [each])
        ]
        if not all(isinstance(each, NamedMetric) for each in listed):
            raise TypeError(f"Expected metrics such as SumMetric(...), but got {metrics!r:.80}.")
        declaration = {each.name: each.metric for each in listed}
        self._router.declare(declaration, {each.name: each.transforms for each in listed})
        self._flat_keys.update(declaration)

    def put(self, /, **values: Any) -> None:
        """Feeds each value to the metrics that read it. It does not wait for a device."""
        self._router.put(values)

    def summarize(self) -> dict[str, Any]:
        """The results as a nested dict, without the keys that got nothing since their reset."""
        return self._read(reset=False)

    summary = summarize

    def reset(self) -> None:
        """Clears the metrics that are not `lifetime`, and all non-finite counts."""
        self._router.reset()

    def trace_and_log(self, step: int, *, reset: bool = True) -> dict[str, Any]:
        """Traces the summary, logs it as a line of text, resets if asked, and returns it."""
        step = _checked_step(step)
        self._require_handler()
        summary = self._read(reset)
        record = self._record(step, summary)
        cells = [f"{key}={describe(result)}" for key, result in results_of(record)]
        self.info("%s", printable("  ".join([f"step {step:,}", *cells])))
        self._emit(record)
        return summary

    def traceAndLog(self, step: int, with_reset: bool = True) -> dict[str, Any]:
        """RLog's name for `trace_and_log`."""
        return self.trace_and_log(step, reset=with_reset)

    def _read(self, reset: bool) -> dict[str, Any]:
        results = self._router.read(reset=reset)
        values = with_no_data_marked(values_of(results))
        self._summarized = {
            id(values[key]): each._replace(value=values[key])
            for key, each in results.items()
            if type(each) is Result
        }
        flat = {key: value for key, value in values.items() if key in self._flat_keys}
        return flat | keys.nest({key: value for key, value in values.items() if key not in flat})

    def _record(self, step: int | str, values: dict[str, Any]) -> Record:
        given = {key: refuse_tracer(key, value) for key, value in keys.flatten(values).items()}
        flat = host_values.copied(given)
        for key, value in given.items():
            if id(value) in self._summarized:
                flat[key] = self._summarized[id(value)]._replace(value=value_of(flat[key]))
        fields = fields_of(host_values.on_host(flat, count_nonfinite=True))
        return Record(_checked_step(step), time=time.time(), **fields)

    def _emit(self, record: Record) -> None:
        traced, arguments = Traced(record), (record.step, record.results)
        entry = self.logger.makeRecord(self.name, TRACE, "", 0, "step %d: %s", arguments, None)
        entry.traced = traced
        self.logger.callHandlers(entry)  # not `log`: what quiets text must not cost numbers
        if traced.errors:
            first, *others = traced.errors
            for other in others:
                first.add_note(f"Another handler failed too: {other!r}")
            raise first

    def _require_handler(self) -> None:
        takers = TraceHandler, logging.handlers.QueueHandler
        logger: logging.Logger | None = self.logger
        while logger is not None:
            if any(isinstance(handler, takers) for handler in logger.handlers):
                return
            logger = logger.parent if logger.propagate else None
        raise ValueError(
            f"Logger {self.name!r} has no handler for traces. Call logs.init, after any logging "
            "config, and name other loggers after that one, as in getLogger('dqn.eval')."
        )


def _checked_step(step: Any) -> int:
    refuse_tracer("step", step)
    try:
        return operator.index(step)
    except TypeError:
        raise TypeError(
            f"trace needs an integer step, but got {step!r:.80}. For text, use info or debug."
        ) from None
