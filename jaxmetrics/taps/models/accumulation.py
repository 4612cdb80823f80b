"""Which gradient an optimizer step applies, and whether it applies any, under `optax.MultiSteps`.

This reads two things that optax keeps private: how `MultiSteps` adds a gradient to the earlier
ones, and the local variables of its `update`.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax


def applied(update: Callable, grads: Any, old: Any, new: Any) -> tuple[Any, list[jax.Array]]:
    """The gradient of a call of `update` between two states, and flags for whether it counts."""
    optax = sys.modules.get("optax")
    if optax is None:
        return grads, []
    flags = _of_callers(optax.MultiSteps.update)
    optimizer = getattr(update, "__self__", None)
    if isinstance(optimizer, optax.MultiSteps):

        def accumulated(grad: jax.Array, earlier: jax.Array) -> jax.Array:
            return optimizer._acc_update(grad, earlier, n_acc=old.mini_step)

        grads = jax.tree.map(accumulated, grads, old.acc_grads)
        flags.append(new.gradient_step != old.gradient_step)
        old = old.inner_opt_state
    accumulators = optax.MultiStepsState, optax.ApplyEvery
    parts = jax.tree.leaves(old, is_leaf=lambda node: isinstance(node, accumulators))
    if any(isinstance(part, optax.ApplyEvery) for part in parts):
        raise ValueError(
            "watch cannot see the accumulated gradient of apply_every, and would average in the "
            "steps that apply nothing. Use watch(MultiSteps(optimizer, k)), or watch what comes "
            "before it, as in chain(watch(optimizer), apply_every(k))."
        )
    if any(isinstance(part, optax.MultiStepsState) for part in parts):
        raise ValueError(
            "watch cannot see the accumulated gradient of a MultiSteps inside another "
            "transformation. Watch that part itself, as in chain(clip, watch(MultiSteps(...)))."
        )
    return grads, flags


def _of_callers(multi_steps: Callable) -> list[jax.Array]:
    """`MultiSteps` runs its inner optimizer on every step, and keeps only the last result."""
    flags, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code is multi_steps.__code__:
            flags.append(frame.f_locals["state"].mini_step == frame.f_locals["k_steps"] - 1)
        frame = frame.f_back
    return flags
