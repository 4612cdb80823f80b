"""`instrument`, which taps the output of every module of a model."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxmetrics.core import keys, patterns
from jaxmetrics.core.metric import Metric
from jaxmetrics.engine.values import as_flags, as_numbers
from jaxmetrics.stats.magnitude import Magnitude
from jaxmetrics.taps.models import copies, unseen
from jaxmetrics.taps.models.recording import Recorder
from jaxmetrics.taps.primitives import collecting
from jaxmetrics.taps.taps import has_sources, several_keys

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MAGNITUDE = Magnitude()
_WHAT_TO_PASS = (
    "Pass an nnx or equinox module, a method of one, or a function that calls linen or Haiku "
    "modules, such as model.apply."
)


def instrument(
    model: Callable[Arguments, Result],
    key: keys.Key = "model",
    *,
    include: str | Iterable[keys.Key] = "**",
    metric: Metric = _MAGNITUDE,
    grads: bool = True,
    mask: ArrayLike | None = None,
) -> Callable[Arguments, Result]:
    """Wraps a model so that it taps the output of every module, and that output's gradient.

    The keys are `<key>/<path>/output` and `<key>/<path>/output_grad`, with the paths that the
    parameters have. Only float arrays count, and several are nested under those names. Another
    method than `__call__` goes under its name, as in `embed/attend/output`.

    A scan inside the model gives an element for each layer, if each iteration has parameters of
    its own. Other loops are pooled, and so are the calls of a shared module. In an output, -inf is
    taken for a masked logit and left out. A module that returns its argument has no `output_grad`.

    Args:
        model: An nnx or equinox module, a method of one, or a function that calls linen or Haiku
            modules, such as `model.apply`. It is not changed.
        key: The parent of every key. Give each model its own.
        include: A pattern for the paths of the modules to tap, or several. `*` stands for any text
            within one part of a path, and `**` for any parts.
        metric: What to measure of each array.
        grads: Whether to tap gradients too. As for `tap_grad`, `grad` must be inside `collect`.
        mask: Non-zero where a token or example counts. It applies to the outputs whose leading
            axes have its shape, and to their gradients. Axes from a `vmap` count as leading.

    Returns:
        A function with the same arguments and results. Outside `collect` it only calls `model`.

    Raises:
        ValueError: While `collect` traces, if no module is called, if a pattern or the mask fits
            none, or if a module would be missed or different layers would share an element.

    Example:
        >>> import flax.linen as nn
        >>> model, x = nn.Sequential([nn.Dense(3), nn.LayerNorm()]), jnp.ones((5, 2))
        >>> params = model.init(jax.random.key(0), x)
        >>> _, metrics = jm.collect(jm.instrument(model.apply))(jm.Metrics(), params, x)
        >>> round(jm.summarize(metrics)["model"]["layers_1"]["output"]["rms"], 3)
        1.0
    """
    _check(model, metric)
    name, included = keys.as_key(key), several_keys(include)
    if not included:
        raise ValueError("instrument got no pattern to include. '**' stands for every module.")

    @functools.wraps(model, updated=())
    def instrumented(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not collecting.value:
            return model(*args, **kwargs)
        flags = None if mask is None else as_flags(as_numbers("instrument's mask", mask))
        flags = None if flags is None else jnp.asarray(flags)
        recorder = Recorder(name, included, metric, bool(grads), flags)
        with recorder.recording(), contextlib.ExitStack() as interceptors:
            for framework in _in_use("flax.linen", "haiku"):
                interceptors.enter_context(framework.intercepting(recorder))
            result = _called(model, recorder, args, kwargs)
        _check_recorded(model, recorder)
        return result

    return instrumented


def _in_use(*frameworks: str) -> Iterator[ModuleType]:
    """Our files for these frameworks. One that the program has not imported has no models."""
    for name in filter(sys.modules.__contains__, frameworks):
        yield importlib.import_module(f"{__package__}.{name.removeprefix('flax.')}")


def _called(model: Any, recorder: Recorder, args: tuple, kwargs: dict) -> Any:
    is_method = hasattr(model, "__func__") and hasattr(model, "__self__")
    module = model.__self__ if is_method else model
    for framework in _in_use("flax.nnx", "equinox"):
        if isinstance(module, framework.Module):
            recorder.is_state = framework.is_state
            method = _name_of(model) if is_method else "__call__"
            try:
                return framework.call(module, method, args, kwargs)
            except (TypeError, ValueError) as error:
                if copies.MARK in str(error):
                    error.add_note(
                        "Under instrument each module has a class of its own, so the model cannot "
                        "stack two into one tree while it runs. Stack them when it is made."
                    )
                raise
    result = model(*args, **kwargs)
    frameworks = list(_in_use("flax.nnx", "equinox"))
    if frameworks and recorder.called and recorder.include == ("**",):
        unseen.refuse_modules(
            model, (args, kwargs), lambda node: any(x.is_model(node) for x in frameworks)
        )
    return result


def _name_of(method: Any) -> str:
    """Its `__name__` may be that of a decorator's inner function."""
    cls = type(method.__self__)
    names = (name for name in dir(cls) if getattr(cls, name, None) is method.__func__)
    return next(names, method.__func__.__name__)


def _check(model: Any, metric: Any) -> None:
    linen = sys.modules.get("flax.linen")
    is_unbound = linen is not None and isinstance(model, linen.Module) and model.scope is None
    if is_unbound or isinstance(model, type) or not callable(model):
        raise TypeError(f"instrument got {model!r:.80}. {_WHAT_TO_PASS}")
    if not isinstance(metric, Metric) or has_sources(metric):
        raise TypeError(
            f"instrument got metric={metric!r}. Pass a metric with no sources, such as Summary()."
        )


def _check_recorded(model: Any, recorder: Recorder) -> None:
    if not recorder.called:
        raise ValueError(f"instrument saw no module called by {model!r:.80}. {_WHAT_TO_PASS}")
    for pattern in recorder.include:
        if not any(patterns.matches(path, pattern) for path in recorder.called):
            raise ValueError(
                f"instrument got include={pattern!r}, which is the path of no module that was "
                f"called. {keys.suggestion(pattern, recorder.called - {''})} A pattern fits whole "
                "paths, so end it with '/**' for all that is under a module."
            )
    if recorder.padding is not None and not recorder.padding.is_used:
        raise ValueError(
            f"instrument got a mask of shape {recorder.padding.shape}, but no output starts with "
            "those axes. Pass a flag for each token or example, such as [batch, length]."
        )
