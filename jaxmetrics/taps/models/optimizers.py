"""`watch`, which taps the norms of what passes through an optax optimizer."""

import collections
import copy
import dataclasses
import warnings
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.exact import float_dtype
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import with_shape
from jaxmetrics.engine.values import Masked
from jaxmetrics.stats.bins import Histogram
from jaxmetrics.taps.calls import tap_with
from jaxmetrics.taps.meshes import tracked_axes
from jaxmetrics.taps.models import norms
from jaxmetrics.taps.primitives import collecting
from jaxmetrics.taps.taps import Watched, callers_line, has_sources, several_keys, under_any

Optimizer = TypeVar("Optimizer")
_Subtrees = dict[str, list[jax.Array]]  # the arrays under each path that gets a key

_TOTAL = "total"
_LOG10_EDGES = tuple(np.linspace(-12, 3, 31).tolist())
_MEAN = Mean()


def watch(
    optimizer: Optimizer,
    *,
    key: keys.Key = "optimizer",
    depth: int = 1,
    histograms: bool = False,
    axis_name: Hashable | None = None,
    over: Metric = _MEAN,
    stacked: str | Iterable[keys.Key] = (),
) -> Optimizer:
    """Wraps an optax optimizer so that it taps the norms of gradients, updates and parameters.

    The optimizer's state and results are unchanged. Like any tap, the norms are logged only inside
    `collect`. The keys are `<key>/<name>/total` and `<key>/<name>/<subtree>`, with these names:

    - `grad_norm` and `update_norm`: of what `update` receives and returns.
    - `param_norm`, if `update` is given the parameters.
    - `update_ratio`, likewise: `update_norm / param_norm`, left out while `param_norm` is 0.

    Wrap a whole `chain` to see the gradients before they are clipped. Put `watch` around
    `MultiSteps` too, because that runs its inner optimizer even on steps that it does not apply.

    Args:
        optimizer: Anything with optax's `init` and `update`.
        key: The parent of every key. Give each optimizer its own.
        depth: How many levels of the parameter tree get keys. With 0, there is only `total`.
        histograms: Adds `grad_log10`, `update_log10` and `param_log10` for the same subtrees: a
            `Histogram` of log10 of each element's size, from -12 to 3. Zeros are below the first
            edge. This costs far more than the norms.
        axis_name: The `pmap` or `shard_map` axis, or a tuple of them, along which the parameters
            are sharded. Norms and histograms are then of the whole arrays.
        over: The metric of each norm. `Summary()` also shows the spikes between two reports.
        stacked: The path of a subtree whose arrays all have a leading axis of layers, as the
            parameters of a `scan` do, or several paths. Each gets a key, whatever `depth` is. Its
            norms, and those under it, have one element for each layer. `total` and the histograms
            still cover all layers together. With `axis_name`, each device must hold a part of
            every layer: if they hold different layers, leave out `stacked` or `axis_name`.

    Returns:
        A transformation of the same type. Outside `collect` it adds nothing to the program.

    Example:
        >>> import optax
        >>> optimizer = jm.watch(optax.sgd(0.5))
        >>> grads = {"head": jnp.array([3.0, 4.0])}
        >>> _, metrics = jm.collect(optimizer.update)(jm.Metrics(), grads, optimizer.init(grads))
        >>> jm.summarize(metrics)["optimizer"]["update_norm"]
        {'head': 2.5, 'total': 2.5}
    """
    inner = getattr(optimizer, "update", None)
    if not (callable(inner) and hasattr(optimizer, "init")):
        raise TypeError(
            f"watch got {optimizer!r:.80}. Pass an optax transformation, such as optax.adam(1e-3)."
        )
    if not isinstance(depth, int | np.integer) or depth < 0:
        raise ValueError(f"watch got depth={depth!r}. Pass an integer of at least 0.")
    if not isinstance(over, Metric) or over.shape or has_sources(over):
        raise TypeError(
            f"watch got over={over!r}. Pass a metric with no shape or sources, such as Summary()."
        )
    axes = () if axis_name is None else axis_name if type(axis_name) is tuple else (axis_name,)
    watcher = _Watcher(keys.as_key(key), depth, axes, over, several_keys(stacked), callers_line())

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        result = inner(updates, state, params, **extra)
        if collecting.value:
            given = {"grad": updates, "param": params, "update": result[0]}
            trees = {name: watcher.subtrees(x) for name, x in given.items() if x is not None}
            watcher.tap_norms(trees)
            if histograms:
                watcher.tap_histograms(trees)
        return result

    if isinstance(optimizer, tuple):
        return optimizer._replace(update=update)  # type: ignore[attr-defined]
    watched = copy.copy(optimizer)  # a class such as MultiSteps
    vars(watched)["update"] = update
    return watched


@dataclasses.dataclass(frozen=True)
class _Watcher:
    """The arguments of one `watch`, and the line that called it."""

    key: str
    depth: int
    axes: tuple[Hashable, ...]
    over: Metric
    stacked: tuple[str, ...]
    line: tuple[str, int]

    def subtrees(self, tree: Any) -> _Subtrees:
        groups = collections.defaultdict(list)
        for path, leaf, _ in keys.walk(tree, lambda node: isinstance(node, jax.Array)):
            if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
                groups[self._subtree_of(path)].append(jnp.asarray(leaf))
        if any(keys.is_under(path, _TOTAL) for path in groups):
            raise ValueError(
                f"watch keeps {_TOTAL!r} for the whole tree, but the parameters have a part of "
                "that name. Rename it, or pass depth=0."
            )
        for name in self.stacked:
            _check_stacked(name, groups, tree)
        return groups

    def tap_norms(self, trees: dict[str, _Subtrees]) -> None:
        results: dict[str, dict[str, Any]]
        results = {f"{name}_norm": self._norms(subtrees) for name, subtrees in trees.items()}
        shapes = {
            f"{name}/{path}": x.shape for name in results for path, x in results[name].items()
        }
        if "param" in trees:
            moved, sizes = results["update_norm"], results["param_norm"]
            # A bias that starts at 0 must not make a healthy run report non-finite values.
            results["update_ratio"] = {
                path: Masked(moved[path] / jnp.where(size == 0, 1, size), size != 0)
                for path, size in sizes.items()
                if path in moved
            }
            shapes |= {f"update_ratio/{path}": size.shape for path, size in sizes.items()}
        # A tap has one metric, and so one shape. `locate` names the first tap that is not finite,
        # so gradients go ahead of what is computed from them, and subtrees ahead of totals.
        taps = collections.defaultdict(dict)  # type: ignore[var-annotated]
        for name, value in keys.flatten(results).items():
            order = not name.startswith("grad"), name.partition("/")[2] == _TOTAL, shapes[name]
            taps[order][name] = value
        watched = self._described(trees["grad"])
        for (*_, shape), values in sorted(taps.items()):
            # By default, a key that the user has declared keeps its metric.
            metric = with_shape(self.over, shape) if shape or self.over is not _MEAN else None
            tap_with(self.key, values, metric=metric, watched=watched)

    def tap_histograms(self, trees: dict[str, _Subtrees]) -> None:
        histogram, smallest = Histogram(_LOG10_EDGES), np.finfo(float_dtype()).tiny
        for name, subtrees in trees.items():
            for path, leaves in subtrees.items():
                for leaf in leaves:
                    exponents = jnp.log10(jnp.maximum(norms.sizes(leaf), smallest))
                    targets = dict.fromkeys(filter(None, (_TOTAL, path)), exponents)
                    copies = norms.copied_along(self.axes, leaf)
                    tap_with(f"{self.key}/{name}_log10", targets, metric=histogram, copies=copies)

    def _subtree_of(self, path: str) -> str:
        """The first `depth` parts of a leaf's path, or as many more as `stacked` needs."""
        if not (self.depth or under_any(path, self.stacked)):
            return ""
        # A stacked subtree has a key of its own, so none of its parents can have one.
        taken = {"", *(parent for name in self.stacked for parent in keys.parents(name))}
        parts = path.split("/")
        subtrees = ("/".join(parts[:length]) for length in range(self.depth, len(parts)))
        return next((subtree for subtree in subtrees if subtree not in taken), path)

    def _norms(self, subtrees: _Subtrees) -> dict[str, jax.Array]:
        found = {
            path: norms.norm(leaves, self.axes, kept=int(under_any(path, self.stacked)))
            for path, leaves in subtrees.items()
        }
        found[_TOTAL] = norms.total(list(found.values()))
        return {path: norm for path, norm in found.items() if path}

    def _described(self, grads: _Subtrees) -> Watched:
        shapes = tuple((path, *(x.shape for x in leaves)) for path, leaves in sorted(grads.items()))
        tracked = tracked_axes(self.axes)
        return Watched((self.line, shapes), tuple(x for x in self.axes if x not in tracked))


def _check_stacked(name: str, subtrees: _Subtrees, tree: Any) -> None:
    leaves = [leaf for path in subtrees if keys.is_under(path, name) for leaf in subtrees[path]]
    leading = {leaf.shape[:1] for leaf in leaves}
    if not leaves:
        paths = (path for path, *_ in keys.walk(tree, lambda node: isinstance(node, jax.Array)))
        hint = keys.suggestion(name, {x for path in paths for x in (path, *keys.parents(path))})
        warnings.warn(
            f"watch got stacked={name!r}, which the parameters lack. {hint}", stacklevel=4
        )
    elif len(leading) > 1 or () in leading:
        raise ValueError(
            f"watch got stacked={name!r}, but the arrays under it have the shapes "
            f"{sorted({leaf.shape for leaf in leaves})}. All must start with one axis of layers."
        )
