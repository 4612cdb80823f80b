"""Reports from inside compiled code.

A program that trains in one `jit` never returns to Python between reports, so it has to call the
host. Under `vmap`, JAX would make that call for every mapped element at every step, due or not.
`_sender` folds every `vmap` into one leading axis of the message, so that the host is called once,
and only if a report is due for some element. `Streams` decides what is sent, and makes the records.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from jaxmetrics.core.axes import unsharded, varying_axes
from jaxmetrics.core.exact import Array, select
from jaxmetrics.engine.metrics import Metrics, merged_over, read
from jaxmetrics.engine.readings import Readings
from jaxmetrics.engine.values import as_flags, as_numbers
from jaxmetrics.host import processes
from jaxmetrics.reporting import configs, records
from jaxmetrics.reporting.delivery import sizes
from jaxmetrics.reporting.delivery.pipeline import Pipeline
from jaxmetrics.reporting.finishing import Finisher
from jaxmetrics.reporting.request import Request, checked_integers, checked_run
from jaxmetrics.reporting.seeds import Identity, identities, repeats


class Message(NamedTuple):
    """What is sent, with one leading axis into which every `vmap` is folded."""

    readings: list[Readings]
    when: Array
    steps: Mapping[str, Array]
    run: Array | None
    config: Mapping[str, Array]
    device: Array | None  # if each device holds runs of its own


class Streams:
    """One Reporter's side of the compiled code that streams to it."""

    def __init__(self, pipeline: Pipeline, maker: records.RecordMaker, finisher: Finisher) -> None:
        self._pipeline, self._maker, self._finisher = pipeline, maker, finisher
        self._collisions = maker.collisions
        self._has_refused = False

    def stream(
        self,
        metrics: Metrics,
        request: Request,
        steps: dict[str, Array],
        when: Any,
        run: Any,
        config: Any,
        axis_name: Hashable | None,
    ) -> Metrics:
        """Sends the results where `when` holds, and returns the state reset there."""
        _check_streamable(metrics)
        steps = {name: _scalar(name or "step", x) for name, x in steps.items()}
        sent_steps = {name: x for name, x in steps.items() if isinstance(x, jax.Array)}
        is_traced = isinstance(run, jax.Array)
        run = _scalar("run", checked_integers("run", run)) if is_traced else checked_run(run)
        own = configs.run_config(config)
        traced = {name: x for name, x in own.items() if isinstance(x, jax.Array)}
        always = when is True
        when = jnp.asarray(_scalar("when", as_flags(as_numbers("when", when))))
        merged = (
            () if axis_name is None else axis_name if type(axis_name) is tuple else (axis_name,)
        )
        if merged:  # devices must agree, or some would wait for the others' collective forever
            when = jax.lax.psum(when.astype(jnp.int32), axis_name) > 0
        copies, separate = _other_device_axes(merged, (metrics, when, run, traced))
        if separate and not (is_traced or traced):
            raise ValueError(
                f"stream runs on each device of the axes {separate}. Pass axis_name= to merge the "
                "devices into one run, or run=jax.lax.axis_index(name) or a traced config= if each "
                "holds its own."
            )
        # What is not traced stays on the host, and is not sent.
        arrive = functools.partial(
            self._arrive,
            request,
            processes.spans_several((metrics, when, sent_steps, traced)),
            {name: x for name, x in steps.items() if name not in sent_steps},
            None if is_traced else run,
            {name: None if name in traced else x for name, x in own.items()},
        )

        def send() -> Array:
            device = jax.lax.axis_index(separate) if separate else None
            readings = read(merged_over(metrics, axis_name))
            message = Message(
                readings, when, sent_steps, run if is_traced else None, traced, device
            )
            leads = sum(map(jax.lax.axis_index, merged + copies), jnp.int32(0)) == 0
            return _sender(arrive, False)(leads, jax.tree.map(lambda array: array[None], message))

        sent = send() if always else jax.lax.cond(when, send, lambda: jnp.zeros_like(when))
        # Depending on `sent` keeps the state's next record behind this one, and keeps `grad` from
        # dropping the call.
        return select(when & sent, metrics.reset(), metrics)

    def _arrive(
        self,
        request: Request,
        spans_processes: bool,
        steps: dict[str, Array],
        run: Any,
        config: dict[str, Any],
        is_mapped: bool,
        sent: Message,
    ) -> None:
        self._pipeline.check_usable()
        sent, ready = jax.tree.map(np.array, sent), records.Moment.now()
        made, results_at = [], records.results_by_index(sent.readings)
        for index, identity in self._due(sent, run, config, is_mapped and sent.run is None).items():
            results = results_at(index)
            own = steps | {name: x[index] for name, x in sent.steps.items()}
            step = records.step_of(results, request, own)
            if sent.device is not None:
                device = int(sent.device[index])
                identity = self._collisions.on_device(request.curves, identity, step, device)
            identity = self._collisions.in_call(request.curves, identity, step)
            made.append(self._maker.record(results, own, identity, request, ready))
        # One computation calls the host once, in the process of its first device.
        to_writers = spans_processes or sent.device is not None or processes.is_first()
        if not to_writers:
            self._refuse_to_guess()
        size = sizes.of_readings(sent.readings, len(made))
        self._pipeline.deliver(lambda: self._finisher.finished(made, request), size, to_writers)

    def _refuse_to_guess(self) -> None:
        """Process 0 may have the same record, another part of the data, or nothing at all."""
        if not self._has_refused:
            self._has_refused = True
            message = (
                f"stream reached process {jax.process_index()}, from a computation that may not "
                "include process 0, so the record is not written. Use a mesh of all processes that "
                "starts with a device of process 0. If every process computes the same on its own, "
                "pass when=jax.process_index() == 0."
            )
            self._pipeline.failures.keep(RuntimeError(message))
            self._pipeline.failures.warn(message)

    def _due(
        self, sent: Message, run: Any, config: dict[str, Any], numbered: bool
    ) -> dict[int, Identity]:
        """The run of each element of the `vmap` that reports now, by the element's index."""
        count, due = len(sent.when), np.flatnonzero(sent.when).tolist()
        own = {
            name: x * count if x else configs.plain(sent.config[name]) for name, x in config.items()
        }
        runs = identities([run] * count if sent.run is None else sent.run.tolist(), own, numbered)
        # Elements may share a bare run= as long as only one of them is due.
        rivals = range(count) if config else due
        for index in (rivals[n] for n in repeats([runs[rival] for rival in rivals])):
            runs[index] = self._collisions.set_apart(runs[index], "lane", index)
        return {index: runs[index] for index in due}


def _sender(arrive: Callable[[bool, Message], None], under_vmap: bool) -> Callable[..., Array]:
    """A host call that stays conditional under `vmap`, where JAX's own would always fire."""

    @custom_vmap
    def send(leads: Array, message: Message) -> Array:
        def call() -> bool:
            callback = functools.partial(jax.debug.callback, functools.partial(arrive, under_vmap))
            jax.lax.cond(leads, callback, lambda _: None, message)
            return True

        # The barrier stops XLA from removing a condition that it knows, and the order with it.
        return jax.lax.cond(jax.lax.optimization_barrier(message.when.any()), call, lambda: False)

    @send.def_vmap
    def send_all(size: int, mapped: Any, leads: Array, message: Message) -> tuple[Array, bool]:
        def widened(array: Array, is_mapped: bool) -> Array:
            return array if is_mapped else jax.lax.broadcast(array, (size,))

        message = jax.tree.map(widened, unsharded(message), mapped[1])
        if mapped[0]:  # this vmap stands for devices, which have been merged
            first = jax.tree.map(lambda array: array[0], message)
            return _sender(arrive, under_vmap)(leads[0], first), False
        folded = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), message)
        return _sender(arrive, True)(leads, folded), False

    return send


def _check_streamable(metrics: Metrics) -> None:
    if np.prod(metrics.batch_shape) != 1:
        raise ValueError(
            f"Cannot stream a state with leading axes {metrics.batch_shape}. Stream inside pmap, "
            "vmap or shard_map, or call combine() first."
        )
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError as error:  # JAX would raise only at the first record
        raise RuntimeError(
            "stream needs JAX's CPU back end, which receives its calls to the host. Add it after "
            "the accelerator, as in JAX_PLATFORMS=cuda,cpu."
        ) from error


def _scalar(name: str, array: Array) -> Array:
    if array.size != 1:
        raise ValueError(f"stream got {name} of shape {array.shape}. Pass one value for each run.")
    return array.reshape(())


def _other_device_axes(merged: tuple[Hashable, ...], tree: Any) -> tuple[tuple, tuple]:
    """The unmerged device axes known to hold mere copies of the tree, and the rest."""
    others = [name for name in jax.sharding.get_abstract_mesh().manual_axes if name not in merged]
    # Where JAX does not track variation, as under pmap, not even an axis index is said to vary.
    tracked = varying_axes([jax.lax.axis_index(name) for name in others])
    copies = tuple(name for name in others if name in tracked - varying_axes(tree))
    return copies, tuple(name for name in others if name not in copies)
