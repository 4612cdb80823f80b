"""Tells from their names which keys are sizes of layers, a training loss, or a total norm."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmetrics.results.layers import Layered, layered

MOST_LAYERS = 2048  # a longer vector counts something else, such as classes or units
_FEWEST_LAYERS = 3  # of two that part, neither is the odd one


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({'|'.join(words.split())})(e?s)?(?![a-z])")


_GRADIENT_NORM = r"(grad(ient)?s?[_ ./-]?(\d\.0_|l2_|global_)?norm|gnorm|l2_grads)"
_LAYER_NORMS = re.compile(rf"(^|[/_])({_GRADIENT_NORM}|(param|weight)s?_norm)(/|$)")
_TOTAL_NORM = re.compile(rf"(.*[/_])?{_GRADIENT_NORM}([/_]total)?(/mean|/max)?")
_WHOLE = r"(train|training|total|batch|step|epoch|mean|avg|lm)"
_LOSS = re.compile(
    rf"(.*/)?({_WHOLE}[_ .-]?)*(loss|nll|xent|cross_entropy|mse)([_ ./-]?{_WHOLE})*|losses/total"
)
_OTHER_PARTS = re.compile(r"/(count|sum|var|std|min|max|nonzero|max_abs|zeros)$")
# A `Summary` may as well hold each task's returns, which are meant to part ways.
_TENSOR = _any_word(
    "output out hidden activation act grad gradient logit residual layer block attention attn mlp"
)
# A held-out loss rises by overfitting, and auxiliary ones, or one of many tasks', by design.
_MAY_RISE = _any_word(r"val valid validation eval evaluation test dev aux kl reg \d+(?=/)")
# Where the data or the target follows the model, a loss grows while all is well.
_MOVING_TARGET = _any_word(
    "return reward rew episode episodic critic actor policy value_loss v_loss q_loss td_loss "
    "discriminator disc d_loss loss_d"
)


class Sizes(NamedTuple):
    """A size that every layer has.

    Attributes:
        quantity: The layered quantity that shows it best.
        called: What a sentence calls it.
        parts: For each argument of `combine`, the key of each layer.
        combine: Gives the sizes from the parts' values.
    """

    quantity: Layered
    called: str
    parts: tuple[tuple[str, ...], ...]
    combine: Callable[..., np.ndarray] = np.asarray


class Total(NamedTuple):
    """A training loss, or else the norm of all gradients."""

    key: str
    is_loss: bool


class Watched(NamedTuple):
    """What to judge among a run's keys, and the keys that show that its target moves."""

    sizes: list[Sizes]
    totals: list[Total]
    moving_target: list[str]


@functools.lru_cache(maxsize=16)  # the runs of a sweep have the same keys
def watched(keys: frozenset[str]) -> Watched:
    """What the rules can judge among the keys of single numbers."""
    own = sorted(key for key in keys if not key.startswith("_"))
    quantities = {each.name: each for each in layered(own)}
    deep = [
        each for each in quantities.values() if _FEWEST_LAYERS <= len(each.layers) <= MOST_LAYERS
    ]
    of_layers = {key for each in deep if _TENSOR.search(_spelt(each.name)) for key in each.keys}
    others = {key: _spelt(key) for key in own if key not in of_layers}
    steady = {key: name for key, name in others.items() if not _MAY_RISE.search(name)}
    return Watched(
        sizes=list(filter(None, (_sizes_in(each, quantities) for each in deep))),
        totals=[
            Total(key, is_loss)
            for key, name in steady.items()
            for is_loss, pattern in ((True, _LOSS), (False, _TOTAL_NORM))
            if pattern.fullmatch(name)
        ],
        moving_target=[key for key, name in others.items() if _MOVING_TARGET.search(name)],
    )


def _sizes_in(quantity: Layered, quantities: dict[str, Layered]) -> Sizes | None:
    metric, _, part = quantity.name.rpartition("/")
    name = _spelt(quantity.name)

    def with_part(other: str) -> tuple[tuple[str, ...], ...]:
        sibling = quantities.get(f"{metric}/{other}")
        if sibling is None or sibling.layers != quantity.layers:
            return ()
        return quantity.keys, sibling.keys

    active = f"the share of active units in {metric}"
    if part == "rms":
        return Sizes(quantity, metric or part, (quantity.keys,))
    if part == "zeros" and with_part("rms"):
        return Sizes(quantity, active, (quantity.keys,), _active_share)
    if _LAYER_NORMS.search(name):
        is_size = not _OTHER_PARTS.search(name) and not with_part("rms")
        return Sizes(quantity, quantity.name, (quantity.keys,)) if is_size else None
    if part == "std" and _TENSOR.search(name) and with_part("mean"):
        return Sizes(quantity, metric, with_part("mean"), np.hypot)
    if part == "nonzero" and _TENSOR.search(name) and with_part("count"):
        return Sizes(quantity, active, with_part("count"), np.divide)
    return None


def _active_share(zeros: np.ndarray) -> np.ndarray:
    return 1 - zeros


def _spelt(key: str) -> str:
    """In lower case, with `EpRewMean` as `ep_rew_mean`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
