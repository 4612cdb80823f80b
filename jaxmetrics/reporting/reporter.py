"""`Reporter`, the one object between a training loop and its writers."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import jax
from jax.typing import ArrayLike

from jaxmetrics.core import keys
from jaxmetrics.engine.metrics import Metrics
from jaxmetrics.host.results import require_concrete
from jaxmetrics.reporting import configs, device_reading, host_values, records, request, seeds
from jaxmetrics.reporting.delivery import sizes
from jaxmetrics.reporting.delivery.failures import Failures
from jaxmetrics.reporting.delivery.pipeline import Pipeline
from jaxmetrics.reporting.finishing import Callback, Finisher, Timer
from jaxmetrics.reporting.request import Against, Keys, Request
from jaxmetrics.reporting.streaming import Streams
from jaxmetrics.results.kinds import Kind
from jaxmetrics.results.record import Record, Run, Writer


class Reporter:
    """Reads results and writes them in order, in the background. Use it in a `with` block.

    Call `report` with a `Metrics` state between steps, `stream` or `stream_taps` from inside `jit`,
    and `write` with host values. Each becomes a `Record` for the callbacks and the writers.

    Each writer has a thread and a queue of 64 MiB, so a slow, hung or failing one delays no other.
    With several processes, each runs the callbacks and process 0 writes.

    Args:
        writers: Objects with `write(record)` and `close()`. Closing the reporter closes them.
        callbacks: Functions that get each record before the writers, and may return more results.
        config: The whole job's hyper-parameters: a nested dict, dataclass, named tuple or argparse
            namespace. Functions, classes and enum members are kept by name, other objects as text.
            Passwords, API keys and access tokens become `REDACTED`, here and in a call's config.
        on_error: With `"raise"`, the error of a writer or callback comes out of the next call
            here, and the caller waits while a queue is full. With `"warn"`, errors only warn, a
            writer whose queue is full drops records, and `flush` and `close` stop waiting for a
            writer that has made no progress for 10 and 60 seconds. You get a warning of each.

    Example:
        >>> memory = jm.writers.Memory()
        >>> with jm.Reporter([memory], config={"adam": {"lr": 0.1}}) as reporter:
        ...     metrics = reporter.report(jm.Metrics().log("loss", 0.5), step=10)
        >>> memory.records[0].step, memory.records[0].results, memory.records[0].config
        (10, {'loss': 0.5}, {'adam/lr': 0.1})
    """

    def __init__(
        self,
        writers: Iterable[Writer],
        *,
        callbacks: Iterable[Callback] = (),
        config: object = None,
        on_error: Literal["raise", "warn"] = "raise",
    ) -> None:
        if on_error not in ("raise", "warn"):
            raise ValueError(f"Got on_error={on_error!r}. Pass 'raise' or 'warn'.")
        flat, failures = configs.job_config(config), Failures(only_warn=on_error == "warn")
        self._maker = records.RecordMaker(flat, seeds.Collisions(failures))
        self._finisher = Finisher(callbacks, flat, failures)
        self._taps_collected: set[bool] = set()  # whether calls of `stream_taps` met a `collect`
        at_close = functools.partial(_last_records, self._finisher, self._taps_collected)
        self._pipeline = Pipeline(writers, failures, at_close)
        self._streams = Streams(self._pipeline, self._maker, self._finisher)
        self._keys_of_reprs: set[str] = set()

    def report(
        self,
        metrics: Metrics,
        step: ArrayLike | keys.Key,
        *,
        axes: str | Sequence[str] = (),
        prefix: keys.Key = "",
        rates: Keys = (),
        against: Against = (),
        run: Run = None,
        config: Mapping[str, Any] | None = None,
        kinds: Mapping[str, Kind] | None = None,
    ) -> Metrics:
        """Sends a state's results to the writers, without waiting for the device.

        Keep the state that it returns, or the next report covers this interval again. Under `jit`,
        use `stream`; for a dict of host values, `write`.

        Args:
            metrics: The state, which may be donated as soon as this returns.
            step: An integer, the key of a `Counter`, or an array with a step for each record.
            axes: A name for each leading axis: `"device"` (combined), `"seed"` (one run each) or
                `"time"` (one record each).
            prefix: Goes before every key.
            rates: Keys of `Counter`s or `Sum`s, for each of which `<key>_per_second` is added.
            against: Other x axes. Pass keys of `Counter`s, or a dict of integers shaped like
                `step`, such as `{"frames": 400}`, which are also added to the results. Each axis
                gets a copy of the record, with that number as its step and keys under `vs_<name>/`.
            run: A name for the run or runs, or an index if no axis is `"seed"`.
            config: The hyper-parameters that tell this run from the others of a sweep. An array or
                a list gives a value for each seed, and is broadcast to the seed axes; a JAX array
                is waited for. A tuple is one value. Unless there is a `"seed"` entry, runs with
                equal configs get one, numbered from 0.
            kinds: How to show the arrays at or under a key: `"array"` (a curve for each element),
                `"line"` (one plot of the values against their index) or `"image"`.

        Returns:
            `metrics.reset()`.

        Example:
            >>> metrics = jax.vmap(lambda x: jm.Metrics().log("loss", x))(jnp.array([2.0, 3.0]))
            >>> with jm.Reporter([jm.writers.Console()]) as reporter:
            ...     metrics = reporter.report(metrics, 10, axes="seed", config={"lr": [0.1, 0.5]})
            lr=0.1,seed=0  step 10  loss=2
            lr=0.5,seed=0  step 10  loss=3
        """
        self._pipeline.check_usable()
        self._pipeline.failures.raise_first()  # before the reset, so the caller keeps this interval
        if isinstance(metrics, Mapping):
            raise TypeError("report takes a Metrics state. For a dict, use Reporter.write.")
        require_concrete(metrics)
        batch_shape = metrics.batch_shape
        names = request.checked_axes(axes, batch_shape)
        named = list(zip(names, batch_shape, strict=True))
        runs = seeds.along_axes(run, config, tuple(n for name, n in named if name == "seed"))
        asked = request.request_for(metrics, step, prefix, rates, against, kinds, names)
        given = request.given_steps(step, against, asked)
        steps = {name: request.steps_along(x, names, batch_shape) for name, x in given.items()}
        devices = tuple(axis for axis, name in enumerate(names) if name == "device")
        shape = tuple(n for name, n in named if name != "device")
        readings, reset = device_reading.read_and_reset(metrics, devices)

        def make() -> list[Record]:
            fetched = device_reading.fetched(readings)
            return self._maker.along_axes(fetched, shape, asked, steps, runs)

        self._queue(make, asked, sizes.of_readings(readings, math.prod(shape)))
        return reset

    def stream(
        self,
        metrics: Metrics,
        step: ArrayLike | keys.Key,
        *,
        when: ArrayLike = True,
        run: Run | jax.Array = None,
        axis_name: Hashable | None = None,
        prefix: keys.Key = "",
        rates: Keys = (),
        against: Against = (),
        config: Mapping[str, Any] | None = None,
        kinds: Mapping[str, Kind] | None = None,
    ) -> Metrics:
        """`report` from inside `jit`, `scan`, `vmap`, `pmap` or `shard_map`.

        An accelerator waits for the host wherever this stands, even if `when` is false. So run the
        steps between two reports in an inner `scan`, and call this after it.

        Args:
            metrics: The state, with no leading axis larger than 1.
            step: An integer, which may be traced, or the key of a `Counter`.
            when: Where false, nothing is reported or reset.
            run: An index, which may be traced, or a name. By default, a `vmap` numbers seeds.
            axis_name: The device axis to merge over, or a tuple of them.
            prefix: As in `report`. So are `rates`, `against` and `kinds`.
            config: As in `report`, with one value for each entry, which may be traced.

        Returns:
            The state, reset where `when` holds.

        Example:
            >>> def train(lr):
            ...     return reporter.stream(jm.Metrics().log("loss", 1 / lr), 1, config={"lr": lr})
            >>> memory = jm.writers.Memory()
            >>> with jm.Reporter([memory]) as reporter:
            ...     metrics = jax.jit(jax.vmap(train))(jnp.array([3e-4, 1e-3]))
            >>> [record.config for record in memory.records]
            [{'lr': 0.0003, 'seed': 0}, {'lr': 0.001, 'seed': 0}]
        """
        self._pipeline.check_usable()
        asked = request.request_for(metrics, step, prefix, rates, against, kinds)
        steps = request.given_steps(step, against, asked)
        return self._streams.stream(metrics, asked, steps, when, run, config, axis_name)

    def stream_taps(
        self,
        step: ArrayLike | keys.Key,
        *,
        when: ArrayLike = True,
        run: Run | jax.Array = None,
        axis_name: Hashable | None = None,
        prefix: keys.Key = "",
        rates: Keys = (),
        against: Against = (),
        config: Mapping[str, Any] | None = None,
        kinds: Mapping[str, Kind] | None = None,
    ) -> None:
        """`stream` for the state of the enclosing `collect`, which it resets where `when` holds.

        Outside any `collect` it does nothing, and `close` warns if it was only ever called there.
        Put a `vmap` over seeds around `collect`: under a `vmap` inside `collect`, this raises. The
        arguments are those of `stream`.

        Example:
            >>> memory = jm.writers.Memory()
            >>> def train():
            ...     jm.tap("loss", 0.5)
            ...     reporter.stream_taps(step=10)
            >>> with jm.Reporter([memory]) as reporter:
            ...     _ = jax.jit(jm.collect(train))(jm.Metrics())
            >>> memory.records[0].results
            {'loss': 0.5}
        """
        from jaxmetrics.taps.calls import on_collected  # only its users pay for the import

        options = {"when": when, "run": run, "axis_name": axis_name, "prefix": prefix}
        options |= {"rates": rates, "against": against, "config": config, "kinds": kinds}
        self._taps_collected.add(on_collected("stream_taps", self.stream, step, **options))

    def write(
        self,
        results: Mapping[Any, Any],
        step: int,
        *,
        prefix: keys.Key = "",
        run: Run = None,
        kinds: Mapping[str, Kind] | None = None,
        edges: Mapping[str, Sequence[float]] | None = None,
        config: Mapping[str, Any] | None = None,
        against: Mapping[str, int] | None = None,
        count_nonfinite: bool = True,
    ) -> None:
        """Queues a copy of host values as one record.

        It suits another trainer's callback, or the result of `MetricsLogger.reduce`. For a
        `Metrics` state, use `report`.

        Args:
            results: A nested dict of numbers, arrays and text. None means no data, and so do the
                masked elements of a NumPy array, and a NaN from `summarize` or
                `MetricsLogger.reduce`. Any other object is kept as its `repr`, with a warning.
            step: An integer.
            prefix: As in `report`. So are `run` and `config`.
            kinds: How to show an array, by key; see `Record`. A `"histogram"` is made from raw
                values. For a `"table"`, name the dict that holds its columns.
            edges: Bin edges, by key, for counts that are already binned.
            against: Other x axes by name, such as `{"frames": 400}`; see `report`.
            count_nonfinite: Whether to count other NaNs and infinite values under `_nonfinite`,
                so that the console, `status` and the plots show them as a problem.

        Example:
            >>> memory = jm.writers.Memory()
            >>> with jm.Reporter([memory]) as reporter:
            ...     reporter.write({"loss": np.nan}, step=3)
            >>> memory.records[0].results
            {'_nonfinite': {'loss': 1}, 'loss': nan}
        """
        self._pipeline.check_usable()
        against = against or {}
        if not isinstance(against, Mapping):
            raise TypeError(f"write got against={against!r}. Pass a dict such as {{'frames': 4}}.")
        kept = host_values.copied(results, kinds, edges)
        (identity,) = seeds.along_axes(run, config, ())
        others = request.names_of_steps(against, kept)
        asked = Request(request.checked_prefix(prefix), against=others)
        given = request.given_steps(step, against, asked)
        steps = {name: request.steps_along(x, (), ()) for name, x in given.items()}

        def make() -> list[Record]:
            ready = host_values.on_host(kept, count_nonfinite)
            for warning in host_values.repr_warnings(ready, self._keys_of_reprs):
                self._pipeline.failures.warn(warning)
            return [self._maker.record(ready, steps, identity, asked, records.Moment.now())]

        self._queue(make, asked, sizes.of_value(kept))
        self._pipeline.failures.raise_first()

    @contextlib.contextmanager
    def time(self, key: keys.Key) -> Iterator[Timer]:
        """Times a block. The next record has the mean of such blocks as `<key>_seconds`.

        JAX returns before its work is done, so pass the block's result to `timer.wait`.

        Args:
            key: The name of the timing, to which no prefix is added.
        """
        self._pipeline.check_usable()
        name, timer = f"{keys.as_key(key)}_seconds", Timer()
        yield timer
        timer._stop()
        self._pipeline.in_turn(functools.partial(self._finisher.add_timing, name, timer.seconds))

    def flush(self) -> None:
        """Waits until everything reported so far has been written, and raises any error.

        Call it before saving a checkpoint, so that the log reaches the checkpoint's step. Logs in
        buckets are uploaded. A signal handler may call this.
        """
        self._pipeline.flush()

    def close(self) -> None:
        """Writes everything that was reported, closes the writers, and raises any error.

        The writers are told that the job finished, unless an exception is being handled. Leaving
        the `with` block calls this, and so does Python's exit.
        """
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._pipeline.exit.tell(error)
        try:
            self.close()
        except Exception as later:
            if error is None:
                raise
            error.add_note(f"Closing the Reporter then raised {later!r}.")

    def _queue(self, make: Callable[[], list[Record]], asked: Request, size: int) -> None:
        self._pipeline.read(make, functools.partial(self._finisher.finished, request=asked), size)


def _last_records(finisher: Finisher, taps_collected: set[bool]) -> list[Record]:
    if taps_collected == {False}:
        warnings.warn(
            "Nothing was collected, because stream_taps was only ever called outside collect. Wrap "
            "the function that calls it in jm.collect. For a trainer that loops in Python, such as "
            "brax's, pass what its callback gets to reporter.write instead.",
            stacklevel=1,
        )
    return finisher.last_records()
