"""`watch`, which taps the norms of what passes through an optax optimizer."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxmetrics.core import keys
from jaxmetrics.core.exact import float_dtype
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import with_shape
from jaxmetrics.engine.values import Masked
from jaxmetrics.stats.bins import Histogram
from jaxmetrics.taps.calls import tap_with
from jaxmetrics.taps.meshes import tracked_axes
from jaxmetrics.taps.models import accumulation, subtrees
from jaxmetrics.taps.models.subtrees import TOTAL, Axes, Leaf
from jaxmetrics.taps.primitives import collecting
from jaxmetrics.taps.taps import Watched, has_sources, several_keys

Optimizer = TypeVar("Optimizer")

_LOG10 = Histogram(tuple(np.linspace(-12, 3, 31).tolist()))
_MEAN = Mean()


def watch(
    optimizer: Optimizer,
    *,
    key: keys.Key = "optimizer",
    depth: int | None = None,
    histograms: bool = False,
    axis_name: Hashable | None = None,
    over: Metric = _MEAN,
    stacked: str | Iterable[keys.Key] | Mapping[keys.Key, int] = (),
    layer_axis_name: Hashable | None = None,
) -> Optimizer:
    """Wraps an optax optimizer so that it taps the norms of gradients, updates and parameters.

    The optimizer's state and results are unchanged. Like any tap, the norms are logged only inside
    `collect`. The keys are `<key>/<name>/total` and `<key>/<name>/<subtree>`, with these names:

    - `grad_norm` and `update_norm`: of what `update` receives and returns.
    - `param_norm`, if `update` is given the parameters.
    - `update_ratio`, likewise: `update_norm / param_norm`, left out while `param_norm` is 0.

    Wrap a whole `chain` to see the gradients before they are clipped. Around `MultiSteps` or inside
    it, the norms are of the accumulated gradient, on the steps that apply it.

    Args:
        optimizer: Anything with optax's `init` and `update`.
        key: The parent of every key. Two watches with one key, or one that is used on trees of
            different shapes, get `optimizer` and `optimizer_2`, in the order of their first use.
        depth: How many levels of the parameter tree get keys. By default, down to the first at
            which it branches. With 0, there is only `total`.
        histograms: Adds `grad_log10`, `update_log10` and `param_log10` for the same subtrees: a
            `Histogram` of log10 of each element's size, from -12 to 3. Zeros are below the first
            edge. This costs far more than the norms.
        axis_name: The `pmap` or `shard_map` axis, or a tuple of them, along which the parameters
            are sharded. Norms and histograms are then of the whole arrays.
        over: The metric of each norm. `Summary()` also shows the spikes between two reports.
        stacked: The path of a subtree whose arrays all have a leading axis of layers, as the
            parameters of a `scan` do; several paths; or a dict from each path to its axis of
            layers. Each gets a key, whatever `depth` is. Its norms, and those under it, have one
            element for each layer. `total` and the histograms still cover all layers together.
        layer_axis_name: The `pmap` or `shard_map` axis along which the devices hold different
            layers of the stacked arrays, or `()` if each holds a part of every layer.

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
    if depth is not None and not (isinstance(depth, int | np.integer) and depth >= 0):
        raise ValueError(f"watch got depth={depth!r}. Pass None, or an integer of at least 0.")
    if not isinstance(over, Metric) or over.shape or has_sources(over):
        raise TypeError(
            f"watch got over={over!r}. Pass a metric with no shape or sources, such as Summary()."
        )
    given = stacked if isinstance(stacked, Mapping) else dict.fromkeys(several_keys(stacked), 0)
    if not all(isinstance(axis, int | np.integer) for axis in given.values()):
        raise TypeError(f"watch got stacked={stacked!r}. The axis of each path is an integer.")
    watcher = _Watcher(
        key=keys.as_key(key),
        depth=depth,
        histograms=histograms,
        over=over,
        stacked={keys.as_key(path): int(axis) for path, axis in given.items()},
        axes=tuple(dict.fromkeys(_as_axes(axis_name) + _as_axes(layer_axis_name))),
        layer_axes=None if layer_axis_name is None else _as_axes(layer_axis_name),
    )

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        result = inner(updates, state, params, **extra)
        if collecting.value:
            grads, flags = accumulation.applied(inner, updates, state, result[1])
            watcher.tap({"grad": grads, "param": params, "update": result[0]}, flags)
        return result

    if isinstance(optimizer, tuple):
        return optimizer._replace(update=update)  # type: ignore[attr-defined]
    watched = copy.copy(optimizer)  # a class such as MultiSteps
    vars(watched)["update"] = update
    return watched


def _as_axes(names: Hashable | None) -> Axes:
    return () if names is None else names if type(names) is tuple else (names,)


@dataclasses.dataclass(frozen=True, eq=False)
class _Watcher:
    """The arguments of one `watch`. `axes` includes `layer_axes`."""

    key: str
    depth: int | None
    histograms: bool
    over: Metric
    stacked: dict[str, int]
    axes: Axes
    layer_axes: Axes | None

    def tap(self, given: dict[str, Any], flags: Sequence[jax.Array]) -> None:
        depth = subtrees.first_branching(given["grad"]) if self.depth is None else self.depth
        trees = {
            name: subtrees.leaves_of(tree, depth, self.stacked, self.axes)
            for name, tree in given.items()
            if tree is not None
        }
        outline = tuple(trees["grad"])
        if not outline:
            return
        untracked = set(self.axes) - tracked_axes(self.axes)
        check = functools.partial(self._check_shards, outline, untracked)
        watched = Watched((self, outline), check)

        def tap(values: Any, **options: Any) -> None:
            tap_with(self.key, functools.reduce(Masked, flags, values), watched=watched, **options)

        taps: dict[tuple, dict[str, Any]] = collections.defaultdict(dict)
        for (name, path), norm in subtrees.norms(trees, self.axes, self.layer_axes or ()).items():
            # A tap has one metric, and so one shape. `locate` names the first that is not finite,
            # so gradients go ahead of what is computed from them, and subtrees ahead of totals.
            shape = jax.tree.leaves(norm)[0].shape
            taps[name != "grad_norm", path == TOTAL, shape][f"{name}/{path}"] = norm
        for (*_, shape), values in sorted(taps.items()):
            is_default = self.over is _MEAN and not shape  # a declared key then keeps its metric
            tap(values, metric=None if is_default else with_shape(self.over, shape))
        for name, leaves in trees.items() if self.histograms else ():
            for leaf, array in leaves.items():
                sizes = jnp.abs(array).astype(float_dtype())
                exponents = jnp.log10(jnp.maximum(sizes, np.finfo(sizes.dtype).tiny))
                targets = (f"{name}_log10/{path}" for path in (TOTAL, leaf.subtree) if path)
                tap(dict.fromkeys(targets, exponents), metric=_LOG10, copies=leaf.copies)

    def _check_shards(
        self,
        outline: Sequence[Leaf],
        untracked: set[Hashable],
        inputs: Sequence[tuple[tuple[int, ...], PartitionSpec]],
    ) -> None:
        """Refuses norms that would mix layers or count copies, as far as can be told.

        A device's array does not say how it was cut. So each is taken for one of the inputs of the
        `shard_map`s around it that have its shape.
        """
        for leaf in outline:
            rank = len(leaf.shape)
            cuts = [[*map(_as_axes, spec), *[()] * rank] for at, spec in inputs if at == leaf.shape]
            for axis in untracked:
                if any(all(axis not in names for names in cut) for cut in cuts):
                    raise ValueError(
                        f"watch cannot tell which arrays are sharded along {axis!r} under pmap or "
                        f"check_vma=False, and one of shape {leaf.shape} is whole on every device. "
                        "Use check_vma=True, or watch the sharded and whole parameters apart."
                    )
            if leaf.layer_axis is None or self.layer_axes is not None:
                continue
            is_sharded = len(leaf.copies) < len(self.axes)
            if any(cut[leaf.layer_axis % rank] for cut in cuts) or (is_sharded and not cuts):
                raise ValueError(
                    f"The devices may hold different layers of {leaf.subtree!r}. Pass watch the "
                    "mesh axis along which they do as layer_axis_name, or layer_axis_name=() if "
                    "each holds a part of every layer."
                )
