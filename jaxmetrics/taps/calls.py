"""`tap`, `tap_grad` and the other calls that act on the state of the enclosing `collect`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxmetrics.core import keys
from jaxmetrics.core.metric import Metric
from jaxmetrics.engine.metrics import Metrics
from jaxmetrics.engine.values import Masked, Weighted, as_flags, as_numbers
from jaxmetrics.taps.primitives import bind_tap, bind_tap_grad, collecting
from jaxmetrics.taps.taps import StateCall, Tap, callers_line, has_sources, take_traced

Value = TypeVar("Value")


def tap(
    key: keys.Key,
    value: Value,
    metric: Metric | None = None,
    *,
    mask: Any = None,
    by_iteration: bool = False,
) -> Value:
    """Logs a value from anywhere inside a function that is wrapped in `collect`.

    A tap counts once each time that the forward program reaches it, however often `grad` or
    `remat` recompute it. Under a `vmap` inside `collect`, the whole batch is logged as one tick.
    Outside any `collect` a tap does nothing, and adds nothing to the program.

    See `tap_grad` for gradients, `watch` for an optimizer, and `scope` for nesting keys.

    Args:
        key: Where to log. A key that the state lacks is declared.
        value: An array or a tree of arrays, which may be `Masked` or `Weighted`. For a metric
            with sources, pass a dict of them.
        metric: What to measure. By default, what is declared for the key, or else `Mean()`.
        mask: Non-zero where the value counts, as in `Metrics.update`.
        by_iteration: If true, the result has one element for each iteration of the innermost
            `scan` around the tap, such as each layer of `nnx.scan`. That scan must be inside
            `collect`, and have at most 1,024 iterations.

    Returns:
        `value`, untouched.

    Example:
        >>> def loss(x):
        ...     return jm.tap("square", x**2, jm.Max()).sum()
        >>> grads, metrics = jm.collect(jax.grad(loss))(jm.Metrics(), jnp.array([1.0, 3.0]))
        >>> grads.tolist(), jm.summarize(metrics)
        ([2.0, 6.0], {'square': 9.0})
    """
    if collecting.value:
        given = value if mask is None else Masked(value, mask)
        tap_with(keys.as_key(key), given, metric=metric, by_iteration=bool(by_iteration))
    return value


def tap_grad(
    key: keys.Key,
    value: Value,
    metric: Metric | None = None,
    *,
    mask: Any = None,
    by_iteration: bool = False,
) -> Value:
    """Returns `value`, and logs the gradient with respect to it during the backward pass.

    Use the value that this returns: only the gradient that flows through it is logged. The `grad`
    or `vjp` must be inside `collect`, as in `collect(grad(f))`; the other way round it warns.
    Outside any `collect` this adds nothing to the program.

    It logs once for each backward pass, and nothing in forward mode. A value that is not used, or
    does not depend on what is differentiated, may log nothing. A value that is the same for a whole
    `vmap` batch logs one gradient, summed over the batch.

    Args:
        key: Where to log. A key that the state lacks is declared.
        value: An array or a tree of arrays. Leaves that are not floats have no gradient.
        metric: What to measure. By default, what is declared for the key, or else `Magnitude()`.
            For a metric with sources, pass a dict with one float array, and any codes beside it.
        mask: As in `tap`, and so is `by_iteration`.

    Example:
        >>> def loss(x):
        ...     hidden = jm.tap_grad("hidden_grad", 2 * x, jm.Max())
        ...     return (hidden**2).sum()
        >>> grads, metrics = jm.collect(jax.grad(loss))(jm.Metrics(), jnp.array([1.0, 3.0]))
        >>> grads.tolist(), jm.summarize(metrics)
        ([8.0, 24.0], {'hidden_grad': 12.0})
    """
    if not collecting.value:
        return value
    parent = keys.as_key(key)
    paths, structure = jax.tree.flatten_with_path(value, lambda x: isinstance(x, Masked | Weighted))
    leaves = [leaf for _, leaf in paths]
    if any(isinstance(leaf, Masked | Weighted) for leaf in leaves):
        raise TypeError(
            f"tap_grad of {parent!r} takes plain arrays. Pass mask= in place of Masked."
        )
    flags = None if mask is None else as_flags(as_numbers(f"The mask of {parent!r}", mask))
    names = [keys.join(parent, *map(_name, path)) for path, _ in paths]
    floats = [at for at, leaf in enumerate(leaves) if _has_gradient(leaf)]
    if has_sources(metric) and len(floats) > 1:
        raise TypeError(
            f"tap_grad of {parent!r} got several float arrays for one metric, but their gradients "
            "come at different times. Give each array a key of its own."
        )
    # The backward pass meets the last one first, and so logs them in sorted order.
    for at in sorted(floats, key=names.__getitem__, reverse=True):
        name, given = (parent, value) if has_sources(metric) else (names[at], leaves[at])
        given = given if flags is None else Masked(given, flags)
        options = {"metric": metric, "by_iteration": bool(by_iteration), "is_gradient": True}
        leaves[at] = bind_tap_grad(*Tap.of(name, given, leaves[at], **options))
    return jax.tree.unflatten(structure, leaves)


def _has_gradient(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _name(step: Any) -> str:
    is_key = isinstance(step, jax.tree_util.DictKey)
    return keys.as_key(step.key if is_key else jax.tree_util.keystr((step,), simple=True))


def tap_with(key: str, value: Any, **options: Any) -> None:
    """Binds a tap with any of `Tap`'s options. The caller has checked that it is collected."""
    made, operands = Tap.of(key, value, **options)
    if made.names:
        bind_tap(made, operands)


def tap_declared(key: str, values: Any, declaration: Any) -> None:
    """Taps one `update` of a tree of metrics under `key`, so that they can share sources."""
    if collecting.value:
        tap_with(key, values, declaration=declaration)


def on_collected(name: str, function: Callable[..., Metrics], *args: Any, **kwargs: Any) -> bool:
    """Replaces the state of the innermost `collect` with `function(state, *args, **kwargs)`.

    The function must have no effect where its keyword `when` is false. Under a `vmap` around
    `collect`, that is all that stops it for a seed which skips a branch or has left a loop.

    Arguments may be traced. Under a `vmap` inside `collect` this raises an error about `name`.

    Returns:
        Whether there is a `collect`. Without one, nothing is done.
    """
    if collecting.value:
        operands, rebuild = take_traced((args, kwargs))
        bind_tap(StateCall(name, function, rebuild, callers_line()), operands)
    return collecting.value
