"""`Reporter`, the one object between a training loop and its writers."""

import atexit
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.metrics import Metrics
from jaxmetrics.core.record import Kind, Writer
from jaxmetrics.host import processes
from jaxmetrics.host.results import fetch, read_copy, require_concrete
from jaxmetrics.reporting import drafts, request, snapshots, streaming
from jaxmetrics.reporting.delivery import Arrival, Callback, Delivery
from jaxmetrics.reporting.drafts import Draft
from jaxmetrics.reporting.request import Keys, Request, Run
from jaxmetrics.reporting.timer import Timer
from jaxmetrics.reporting.worker import Failures, Worker

_reset = jax.jit(Metrics.reset)


class Reporter:
    """Reads results and writes them in order, in the background. Use it in a `with` block.

    If a writer or callback raises, the others carry on, and the error comes out of the next call
    here. With several processes, each runs the callbacks and process 0 writes.

    >>> memory = jm.writers.Memory()
    >>> with jm.Reporter([memory]) as reporter:
    ...     metrics = reporter.report(jm.Metrics().log("loss", 0.5), step=10)
    >>> memory.records[0].step, memory.records[0].results
    (10, {'loss': 0.5})

    Args:
        writers: Objects with `write(record)` and `close()`. Closing the reporter closes them.
        callbacks: Functions that get each record before the writers, and may return more results.
    """

    def __init__(self, writers: Iterable[Writer], *, callbacks: Iterable[Callback] = ()) -> None:
        if not isinstance(writers, Iterable) or not isinstance(callbacks, Iterable):
            raise TypeError("Reporter takes lists, as in Reporter([writer], callbacks=[function]).")
        self._failures = Failures()
        self._delivery = Delivery(writers, callbacks, self._failures)
        # Two threads, so that a slow writer cannot shift the times that rates are made of.
        self._reading = Worker("reading results", self._failures)
        self._writing = Worker("writing results", self._failures)
        self._closed = False
        atexit.register(self.close)

    def report(
        self,
        metrics: Metrics,
        step: Any,
        *,
        axes: str | Sequence[str] = (),
        prefix: keys.Key = "",
        rates: Keys = (),
        against: Keys = (),
        run: Run = None,
    ) -> Metrics:
        """Queues the results and returns `metrics.reset()`, without waiting for the device.

        Args:
            metrics: The state, which may be donated as soon as this returns.
            step: An integer, the key of a `Counter`, or an array with a step for each record.
            axes: A name for each leading axis: `"device"` (combined), `"seed"` (one run each) or
                `"time"` (one record each).
            prefix: Goes before every key.
            rates: Keys of `Counter`s or `Sum`s, for each of which `<key>_per_second` is added.
            against: Keys of other `Counter`s. Each gets a copy of the record with that counter as
                its step, under `vs_<key>/`.
            run: An index or a name for the run, if no axis is `"seed"`.
        """
        self._check_usable()
        self._failures.raise_first()  # before the reset, so that the caller keeps this interval
        if isinstance(metrics, Mapping):
            raise TypeError("report takes a Metrics state. For a dict, use Reporter.write.")
        require_concrete(metrics)
        names, run = drafts.checked_axes(axes, metrics.batch_shape), request.checked_run(run)
        if run is not None and "seed" in names:
            raise ValueError("A 'seed' axis numbers its own runs. Leave out run=, or use prefix=.")
        asked = request.request_for(metrics, step, prefix, rates, against)
        steps = 0
        if not asked.step_key:
            steps = drafts.steps_along(request.checked_step(step), names, metrics.batch_shape)
        devices = tuple(axis for axis, name in enumerate(names) if name == "device")
        readings = read_copy(processes.gathered(metrics, devices[0] if devices else None), devices)
        self._queue(asked, lambda: drafts.drafts_of(fetch(readings), names, asked, steps, run))
        return _reset(metrics)

    def stream(
        self,
        metrics: Metrics,
        step: Any,
        *,
        when: Any = True,
        run: Any = None,
        axis_name: Hashable | None = None,
        prefix: keys.Key = "",
        rates: Keys = (),
        against: Keys = (),
    ) -> Metrics:
        """`report` from inside `jit`, `scan`, `vmap`, `pmap` or `shard_map`.

        Args:
            metrics: The state, with no leading axis larger than 1.
            step: An integer, which may be traced, or the key of a `Counter`.
            when: Where false, nothing is reported or reset.
            run: An index, which may be traced, or a name. By default each `vmap` lane is a seed.
            axis_name: The device axis to merge over, or a tuple of them.
            prefix: As in `report`, and so are `rates` and `against`.

        Returns:
            The state, reset where `when` holds.
        """
        self._check_usable()
        asked = request.request_for(metrics, step, prefix, rates, against)

        def receive(ready: list[Draft], only_here: bool) -> None:
            self._check_usable()
            with self._failures.caught("streaming"):
                if len({draft.run for draft in ready}) < len(ready):
                    raise ValueError(
                        "Several vmap lanes stream to one run. Give each its own run=."
                    )
            # Not behind the reading thread, which may be waiting for this very computation.
            self._hand_over(Arrival.now(ready, asked, only_here or processes.is_first()))

        return streaming.stream(receive, metrics, asked, step, when, run, axis_name)

    def write(
        self,
        results: Mapping[Any, Any],
        step: int,
        *,
        prefix: keys.Key = "",
        run: Run = None,
        kinds: Mapping[str, Kind] | None = None,
        edges: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        """Queues a nested dict of numbers, arrays and text as one record. NaN means no data.

        `kinds` says, by key, how to show an array; see `Record`. A `"histogram"` is made from raw
        values. To write counts that are already binned, give their `edges` instead.
        """
        self._check_usable()
        asked, run = Request(request.checked_prefix(prefix)), request.checked_run(run)
        steps = drafts.steps_along(request.checked_step(step), (), ())
        kept = snapshots.frozen(results, kinds, edges)

        def prepare() -> list[Draft]:
            kept.values = {key: snapshots.on_host(value) for key, value in kept.values.items()}
            return [Draft(kept, np.asarray(steps).item(), run)]

        self._queue(asked, prepare)
        self._failures.raise_first()

    @contextlib.contextmanager
    def time(self, key: keys.Key) -> Iterator[Timer]:
        """Times a block. The next record has the mean of such blocks as `<key>_seconds`.

        JAX returns before its work is done, so pass the block's result to `timer.wait`.
        """
        self._check_usable()
        name, timer = f"{keys.as_key(key)}_seconds", Timer()
        yield timer
        timer._stop()
        add = functools.partial(self._delivery.add_timing, name, timer.seconds)
        self._reading.submit(lambda: self._writing.submit(add))

    def flush(self) -> None:
        """Waits until everything reported so far has been written, and raises any error."""
        self._check_thread()
        if not self._closed:
            jax.effects_barrier()
            self._reading.wait()
            self._writing.submit(self._delivery.flush)
            self._writing.wait()
        self._failures.raise_first()

    def close(self) -> None:
        """Writes everything that was reported, closes the writers, and raises any error."""
        self._check_thread()
        if not self._closed:
            try:
                jax.effects_barrier()
            finally:
                self._closed = True
                self._reading.submit(lambda: self._writing.submit(self._delivery.close))
        # If Ctrl-C interrupts the wait, the interpreter's exit resumes it.
        self._reading.stop()
        self._writing.stop()
        atexit.unregister(self.close)
        self._failures.raise_first()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            self.close()
        except Exception as later:
            if error is None:
                raise
            error.add_note(f"Closing the Reporter then raised {later!r}.")

    def _check_usable(self) -> None:
        self._check_thread()
        if self._closed:
            raise ValueError(
                "This Reporter is closed. Report inside its with block; a jitted function keeps "
                "streaming to the Reporter that it was traced with."
            )

    def _check_thread(self) -> None:
        if self._writing.is_current:
            raise ValueError("A callback or writer cannot call its Reporter. Return more results.")

    def _queue(self, asked: Request, prepare: Callable[[], list[Draft]]) -> None:
        to_writers = processes.is_first()
        self._reading.submit(lambda: self._hand_over(Arrival.now(prepare(), asked, to_writers)))

    def _hand_over(self, arrival: Arrival) -> None:
        self._writing.submit(functools.partial(self._delivery.deliver, arrival))
