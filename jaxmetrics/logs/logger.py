"""`Logger`: a standard logger that also traces and accumulates metrics."""

import logging
import operator
import time
import warnings
from typing import Any

from jaxmetrics.core import keys
from jaxmetrics.core.record import Record
from jaxmetrics.core.results import HostResults
from jaxmetrics.host.logged.values import capture_item, on_host, refuse_tracer
from jaxmetrics.logs.accumulator import Accumulator
from jaxmetrics.logs.handlers import TRACE, Traced
from jaxmetrics.writers import console_text
from jaxmetrics.writers.results import results_of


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
        self._accumulator = Accumulator()
        self._summary = HostResults()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("logger"), name)

    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        return msg, kwargs  # the base class would drop the caller's `extra`

    def trace(self, /, step: int, **values: Any) -> None:
        """Writes values at a step to the structured handlers, and not to the console or `log.log`.

        This waits for JAX arrays. If a handler fails, the others still write, and then it raises.
        """
        self._emit(self._record(step, values))

    def add_metrics(self, declaration: Any) -> None:
        """Declares a nested dict of metrics for `put`. A key declared again starts afresh."""
        self._accumulator.declare(declaration)

    def put(self, /, **values: Any) -> None:
        """Feeds each value to the metrics that read it. It does not wait for a device."""
        self._accumulator.put(values)

    def summarize(self) -> dict[str, Any]:
        """The results as a nested dict, without the keys that got nothing since their reset."""
        self._summary = self._accumulator.read()
        return keys.nest(self._summary.values)

    def reset(self) -> None:
        """Clears the metrics that are not `lifetime`, and all non-finite counts."""
        self._accumulator.reset()

    def trace_and_log(self, step: int, *, reset: bool = True) -> dict[str, Any]:
        """Traces the summary, logs it as a line of text, resets if asked, and returns it."""
        step = _checked_step(step)
        self._summary = self._accumulator.read(reset=reset)
        summary = keys.nest(self._summary.values)
        record = self._record(step, summary)
        cells = [f"{result.key}={console_text.describe(result)}" for result in results_of(record)]
        self.info("%s", console_text.printable("  ".join([f"step {step:,}", *cells])))
        self._emit(record)
        return summary

    def _record(self, step: int, values: dict[str, Any]) -> Record:
        given, summary = keys.flatten(values), self._summary
        keys.check_no_parents(given)
        # `**summary` passes only the values on, so its histograms and series are known by identity.
        known = {id(summary.values[key]): key for key in summary.kinds}
        same = {key: known[id(each)] for key, each in given.items() if id(each) in known}
        return Record(
            _checked_step(step),
            keys.nest({key: on_host(capture_item(key, each)) for key, each in given.items()}),
            time=time.time(),
            kinds={key: summary.kinds[was] for key, was in same.items()},
            edges={key: summary.edges[was] for key, was in same.items() if was in summary.edges},
        )

    def _emit(self, record: Record) -> None:
        if self.logger.getEffectiveLevel() > TRACE and not self._has_own_level():
            warnings.warn(
                f"Logger {self.name!r} drops its traces, since logs.init has not set it up. Name "
                "it after the logger that was, as in getLogger('dqn.train') for init('dqn').",
                stacklevel=3,
            )
        traced = Traced(record)
        self.log(TRACE, "step %d: %s", record.step, record.results, extra={"traced": traced})
        if traced.errors:
            for other in traced.errors[1:]:
                traced.errors[0].add_note(f"Another handler failed too: {other!r}")
            raise traced.errors[0]

    def _has_own_level(self) -> bool:
        """Whether it or a parent other than the root was given a level."""
        logger = self.logger
        while logger.parent is not None and not logger.level:
            logger = logger.parent
        return logger.parent is not None


def _checked_step(step: Any) -> int:
    refuse_tracer("step", step)
    try:
        return operator.index(step)
    except TypeError:
        raise TypeError(
            f"trace needs an integer step, but got {step!r:.80}. For text, use info or debug."
        ) from None
