"""`collect`, which turns a function with taps into one that takes and returns a state."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import flax
import jax

from jaxmetrics.core import keys
from jaxmetrics.engine.metrics import Metrics
from jaxmetrics.taps.taps import several_keys

Result = TypeVar("Result")


def collect(
    f: Callable[..., Result], *, locate: bool = False, skip: str | Iterable[keys.Key] = ()
) -> Callable[..., tuple[Result, Metrics]]:
    """Turns a function with taps into one that takes a `Metrics` state and returns it updated.

    The function's results, gradients, random draws and callbacks stay as they were. Its loops
    take bounded memory, however long they are. Put `jit`, and any `vmap`
    over seeds, around `collect`. See `tap`, and `Reporter.stream_taps` for reports from inside.

    Args:
        f: A function that `jax.jit` could trace. Its arguments may be of any type, and it may
            change flax nnx objects among them in place.
        locate: If true, the state also records the interval's first tap that saw a non-finite
            value. `summarize` and reports show it under `"_first_nonfinite"`, as its `key`, the
            number of earlier calls with `locate` (`call`), and the index of each loop around the
            tap, outermost first (`loop`).
        skip: A key or pattern such as `"**/output_grad"`, or several. Taps at or under them are
            dropped, and cost nothing. Keys that the state already has stay in it, so a step that
            skips can share a state with one that does not.

    Returns:
        The function `(metrics, *args, **kwargs) -> (f's result, metrics)`. It declares every
        tapped key that is new, even in a branch that is not taken.

    Raises:
        ValueError: While tracing, for a tap that could not be counted exactly.

    Example:
        >>> def total(xs):
        ...     return jax.lax.scan(lambda s, x: (s + jm.tap("x", x), None), 0.0, xs)[0]
        >>> result, metrics = jax.jit(jm.collect(total))(jm.Metrics(), jnp.arange(5.0))
        >>> float(result), jm.summarize(metrics)
        (10.0, {'x': 2.0})
        >>> _, metrics = jm.collect(total, locate=True)(jm.Metrics(), jnp.array([1.0, jnp.nan]))
        >>> jm.summarize(metrics)["_first_nonfinite"]
        {'call': 0, 'key': 'x', 'loop': [1]}
    """
    if not callable(f):
        raise TypeError(f"collect got {f!r:.80}. Write collect(f)(metrics, *args).")
    skipped = several_keys(skip)
    # Only now, so that a JAX whose internals have moved still runs a model that has taps.
    try:
        from jaxmetrics.taps.tracing.collected import collected_call
    except ImportError as error:
        raise RuntimeError(
            f"collect does not work with JAX {jax.__version__} and flax {flax.__version__}. "
            "Upgrade jaxmetrics, or install the versions that its manual names."
        ) from error

    def collected(metrics: Metrics, /, *args: Any, **kwargs: Any) -> tuple[Result, Metrics]:
        if not isinstance(metrics, Metrics):
            raise TypeError(
                f"A collected function takes the Metrics state first, but got {metrics!r:.80}. "
                "Write collect(f)(metrics, *args), starting from jm.Metrics()."
            )
        return collected_call(f, metrics, args, kwargs, locate, skipped)

    # Without `__wrapped__`, or jit would take the positions of named arguments from `f`.
    functools.update_wrapper(collected, f, updated=())
    del collected.__wrapped__  # type: ignore[attr-defined]
    return collected
