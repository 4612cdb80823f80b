"""Sends readings to the host from inside compiled code, once for each run."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from jaxmetrics.core.axes import unsharded, varying_axes
from jaxmetrics.core.exact import Array, select
from jaxmetrics.core.metrics import Metrics, merged_over, read
from jaxmetrics.core.results import Readings
from jaxmetrics.core.values import as_flags, as_numbers
from jaxmetrics.reporting.drafts import Draft, draft_of
from jaxmetrics.reporting.request import Request, checked_integers, checked_run, checked_step

Receiver = Callable[[list[Draft], bool], None]  # drafts, and whether only this process has them


class _Lanes(NamedTuple):
    """What is sent, with one leading axis into which every `vmap` is folded."""

    readings: list[Readings]
    when: Array
    step: Array | None
    run: Array | None


def stream(
    receive: Receiver,
    metrics: Metrics,
    request: Request,
    step: Any,
    when: Any,
    run: Any,
    axis_name: Hashable | None,
) -> Metrics:
    """Sends the results where `when` holds, and returns the state reset there."""
    if np.prod(metrics.batch_shape) != 1:
        raise ValueError(
            f"Cannot stream a state with leading axes {metrics.batch_shape}. Stream inside pmap, "
            "vmap or shard_map, or call combine() first."
        )
    step = 0 if request.step_key else _scalar("step", checked_step(step))
    is_traced = isinstance(run, jax.Array)
    run = _scalar("run", checked_integers("run", run)) if is_traced else checked_run(run)
    always = when is True
    when = jnp.asarray(_scalar("when", as_flags(as_numbers("when", when))))
    merged = () if axis_name is None else axis_name if type(axis_name) is tuple else (axis_name,)
    if merged:  # devices must agree, or some would wait for the others' collective forever
        when = jax.lax.psum(when.astype(jnp.int32), axis_name) > 0
    copies, separate = _other_device_axes(merged, (metrics, when, run))
    if separate and not is_traced:
        raise ValueError(
            f"stream runs on each device of the axes {separate}. Pass axis_name= to merge the "
            "devices into one run, or run=jax.lax.axis_index(name) if each holds its own."
        )

    def arrive(numbered: bool, lanes: _Lanes) -> None:
        lanes = jax.tree.map(np.array, lanes)
        drafts = []
        for lane in np.flatnonzero(lanes.when).tolist():
            at = step if lanes.step is None else lanes.step[lane]
            name = int(lanes.run[lane]) if lanes.run is not None else run
            if numbered and lanes.run is None:
                name = lane if run is None else f"{run}_seed_{lane}"
            drafts.append(draft_of(lanes.readings, lane, request, at, name))
        receive(drafts, bool(separate))

    def send() -> Array:
        traced = (x if isinstance(x, jax.Array) else None for x in (step, run))
        lanes = _Lanes(read(merged_over(metrics, axis_name)), when, *traced)
        leads = sum(map(jax.lax.axis_index, merged + copies), jnp.int32(0)) == 0
        return _sender(arrive, False)(leads, jax.tree.map(lambda array: array[None], lanes))

    sent = send() if always else jax.lax.cond(when, send, lambda: jnp.zeros_like(when))
    # Depending on `sent` keeps the state's next record behind this one, and keeps `grad` from
    # dropping the call.
    return select(when & sent, metrics.reset(), metrics)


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


def _sender(arrive: Callable[[bool, _Lanes], None], numbered: bool) -> Callable[..., Array]:
    """A host call that stays conditional under `vmap`, where JAX's would fire for every lane."""

    @custom_vmap
    def send(leads: Array, lanes: _Lanes) -> Array:
        def call() -> bool:
            callback = functools.partial(jax.debug.callback, functools.partial(arrive, numbered))
            jax.lax.cond(leads, callback, lambda _: None, lanes)
            return True

        # The barrier stops XLA from removing a condition that it knows, and the order with it.
        return jax.lax.cond(jax.lax.optimization_barrier(lanes.when.any()), call, lambda: False)

    @send.def_vmap
    def send_all(size: int, mapped: Any, leads: Array, lanes: _Lanes) -> tuple[Array, bool]:
        def widened(array: Array, is_mapped: bool) -> Array:
            return array if is_mapped else jax.lax.broadcast(array, (size,))

        lanes = jax.tree.map(widened, unsharded(lanes), mapped[1])
        if mapped[0]:  # this vmap stands for devices, which have been merged
            return _sender(arrive, numbered)(leads[0], jax.tree.map(lambda x: x[0], lanes)), False
        folded = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), lanes)
        return _sender(arrive, True)(leads, folded), False

    return send
