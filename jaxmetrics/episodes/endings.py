"""How episodes ended: the values that stood at the end, the reasons and the outcomes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.exact import Array, float_dtype, namespace
from jaxmetrics.engine.values import Masked, Screened, Weighted, as_flags, as_numbers
from jaxmetrics.episodes.stepping import OfOneEnvironment

SHORT_EPISODES = "short_episodes"
DIGIT_BITS, DIGITS = 22, 3  # of a 64-bit integer, in pieces that float32 holds exactly

_NO_DONE = "NoDone"
_OUTCOMES = ("WIN", "PARTIAL_WIN", "DRAW", "PARTIAL_LOSS", "LOSE")


def at_end(finished: Mapping[str, Any], values: Any) -> dict[str, Any]:
    """Masks a tree of values to the environments whose episode has just ended.

    Their mean is then a mean over episodes, and not over steps. Values keep their dtype, so you can
    also log integers to `Categories` and `Heatmap`.

    Args:
        finished: The second result of `Episodes.step` or `Episodes.rollout`.
        values: Any pytree. Each leaf has the leading axes of `done`, or is a scalar that holds for
            every environment. Leaves that are not numbers are left out.

    Returns:
        A nested dict of `Masked` values.

    Example:
        >>> episodes = jm.Episodes(2, autoreset="same_step")
        >>> episodes, finished = episodes.step(jnp.ones(2), jnp.array([False, True]))
        >>> ending = jm.episodes.at_end(finished, {"fuel": jnp.array([9.0, 4.0]), "map": "north"})
        >>> jm.summarize(jm.Metrics().log("end", ending))
        {'end': {'fuel': 4.0}}
    """
    length = _masked(finished, "length", "Pass the second result of Episodes.step or rollout.")

    def at_the_end(value: Array) -> Masked:
        own_axes = tuple(range(length.mask.ndim, value.ndim))
        flags = length.mask, getattr(length, "awaited", None)
        ended, awaited = jax.tree.map(lambda x: jnp.expand_dims(x, own_axes), flags)
        return Screened(value, ended, awaited=awaited)

    return keys.nest({key: at_the_end(x) for key, x in _numbers(values, length.mask.shape)})


def short_episodes(
    finished: Mapping[str, Any], parameters: Any = None, *, exact: bool = False
) -> dict[str, Any]:
    """The length and parameters of each episode under `min_length`, for `warn_short_episodes`.

    Log the result as a `Window(n, reduce=None, lifetime=False)`, which keeps the newest `n`.

    Args:
        finished: The second result of `Episodes.step` or `Episodes.rollout`.
        parameters: A tree of values that describe each environment's episode, shaped as for
            `at_end`. Each element of a vector gets a key of its own.
        exact: Also keeps what you need to replay an episode: the index of its environment on its
            device, and every digit of integer parameters such as seeds. A window holds floats, and
            would round those to 7 digits.

    Returns:
        `Masked` values under `short_episodes/length` and `short_episodes/parameters/...`. With
        `exact`, also under `short_episodes/env` and `short_episodes/digits/...`.

    Example:
        >>> episodes = jm.Episodes(2, autoreset="same_step", min_length=5)
        >>> episodes, finished = episodes.step(jnp.ones(2), jnp.array([False, True]))
        >>> short = jm.episodes.short_episodes(finished, {"wind": jnp.array([2.0, 30.0])})
        >>> jm.summarize(jm.Metrics().log("episode", short))["episode"]
        {'short_episodes': {'length': 1.0, 'parameters': {'wind': 30.0}}}
    """
    short = _masked(finished, "short", "Pass min_length= to Episodes.").value
    values = {"length": finished["length"].value}
    for key, value in _numbers(parameters, short.shape):
        for index in np.ndindex(value.shape[short.ndim :]):
            name = keys.join(key, *map(str, index))
            values[f"parameters/{name}"] = value[..., *index]
            if exact and value.dtype.kind in "iu" and value.dtype.itemsize >= 4:
                for place, digit in enumerate(_digits(value[..., *index])):
                    values[f"digits/{name}/{place}"] = digit
    if exact and not isinstance(finished["short"], OfOneEnvironment):
        values["env"] = np.broadcast_to(np.arange(short.shape[-1]), short.shape)
    return {SHORT_EPISODES: keys.nest({key: Masked(x, short) for key, x in values.items()})}


def done_reasons(*agents: Any) -> dict[str, Any]:
    """Joins several agents' flags for why an episode ended, such as a crash or a timeout.

    A reason is true where any of the agents gives it. The extra reason `NoDone` is true where no
    reason is. Pass the result through `at_end`, so that its means are shares of the finished
    episodes.

    The agents are those that control one vehicle or body, which CoRL calls a platform. Call this
    once for each platform. It raises if the flags are nested by reason and then by platform, since
    one platform's flags would then clear `NoDone` for all.

    Args:
        *agents: For each agent, a dict of flags by reason, which may be nested. All flags have one
            shape. None counts as false, and `"__all__"` is ignored.

    Returns:
        A nested dict of boolean arrays.

    Example:
        >>> pilot = {"crash": jnp.array([True, False]), "__all__": jnp.array([True, True])}
        >>> reasons = jm.episodes.done_reasons(pilot, {"crash": None})
        >>> {name: flags.tolist() for name, flags in reasons.items()}
        {'crash': [True, False], 'NoDone': [False, True]}
    """
    leaves = [leaf for agent in agents for leaf in keys.walk(agent, lambda node: node is None)]
    _check_one_platform({name for name, _, parent in leaves if parent})
    names = [name for name, _, _ in leaves if "__all__" not in name.split("/")]
    if "" in names or _NO_DONE in names:
        raise ValueError(
            f"done_reasons got the reasons {names}. Pass a dict for each agent, such as "
            f"{{'crash': crashed}}, without {_NO_DONE!r}, which it adds."
        )
    given = [(name, flag) for name, flag, _ in leaves if name in names and flag is not None]
    flags = _same_shape([(f"Reason {name!r}", flag) for name, flag in given])
    fired = jnp.zeros_like(flags[0], bool) if flags else jnp.bool_(False)
    reasons = dict.fromkeys(names, fired)
    for (name, _), flag in zip(given, map(as_flags, flags), strict=True):
        reasons[name] |= flag
        fired |= flag
    return keys.nest(reasons | {_NO_DONE: ~fired})


def outcomes(
    *codes: Any, names: Sequence[str] = _OUTCOMES, at_least: bool = False
) -> dict[str, jax.Array]:
    """Turns integer codes into a 0 or 1 for each outcome, such as a win or a loss.

    Pass the result through `at_end`, so that its means are rates over all finished episodes.

    Args:
        *codes: An integer array of indices into `names`. If several conditions can decide an
            episode, pass an array for each, and an outcome is 1 where any of them names it. A
            negative code means no outcome. A code that is too large gives NaN, which metrics count
            as non-finite.
        names: The outcomes, from best to worst.
        at_least: Adds `AT_LEAST_<name>`, which is 1 for that outcome or a better one. The best and
            the worst outcome get none.

    Returns:
        A dict of float arrays by outcome.

    Example:
        >>> rates = jm.episodes.outcomes(jnp.array([0, 1, -1]), names=("win", "loss"))
        >>> {name: flags.tolist() for name, flags in rates.items()}
        {'win': [1.0, 0.0, 0.0], 'loss': [0.0, 1.0, 0.0]}
    """
    if isinstance(names, str | set | frozenset) or not 0 < len(set(names)) == len(names):
        raise ValueError(f"outcomes got names={names!r}. Pass a sequence of distinct names.")
    arrays = _same_shape([(f"Outcome code {at}", code) for at, code in enumerate(codes)])
    if not arrays or any(array.dtype.kind not in "iu" for array in arrays):
        raise TypeError(
            f"outcomes takes integer codes, but got {[str(array.dtype) for array in arrays]}. "
            "Pass the index of the outcome in names, or -1 for none."
        )
    stacked = jnp.stack(arrays)
    matches = {name: stacked == code for code, name in enumerate(names)}
    for code in range(1, len(names) - 1) if at_least else ():
        matches[f"AT_LEAST_{names[code]}"] = (stacked >= 0) & (stacked <= code)
    known = (stacked < len(names)).all(axis=0)
    return {
        name: jnp.where(known, match.any(axis=0).astype(float_dtype()), jnp.nan)
        for name, match in matches.items()
    }


def _digits(integers: Array) -> Iterator[Array]:
    """The lowest first. The last one carries the sign."""
    for _ in range(DIGITS - 1):
        yield integers & (2**DIGIT_BITS - 1)
        integers = integers >> DIGIT_BITS
    yield integers


def _check_one_platform(nested: set[str]) -> None:
    """Refuses flags by reason and then platform, where one platform's would clear `NoDone`."""
    last = sorted({name.rpartition("/")[2] for name in nested} - {"__all__"})
    if 1 < len(last) < sum(not name.endswith("/__all__") for name in nested):
        raise ValueError(
            f"done_reasons got {last} under several names, as if they were platforms, but it gives "
            f"one {_NO_DONE}. Call it for each platform, with {{reason: flags[platform]}} for each "
            "agent. If they are all reasons, spell each in full, as in {'left/crash': flags}."
        )


def _masked(finished: Mapping[str, Any], key: str, remedy: str) -> Masked:
    if not isinstance(finished, Mapping) or not isinstance(finished.get(key), Masked):
        raise KeyError(f"The finished episodes have no {key!r}. {remedy}")
    return finished[key]


def _numbers(tree: Any, leading: tuple[int, ...]) -> Iterator[tuple[str, Array]]:
    """The numeric leaves by key, each with the leading axes."""
    walked = keys.walk(tree, lambda node: isinstance(node, Masked | Weighted))
    leaves = keys.unique((key, leaf) for key, leaf, _ in walked)
    keys.check_no_parents(leaves)
    if "" in leaves:
        raise TypeError("Expected values by key, but got a bare one. Pass {'fuel': fuel}.")
    for key, leaf in leaves.items():
        if isinstance(leaf, Masked | Weighted):
            wrapper = type(leaf).__name__
            raise TypeError(f"{key!r} is {wrapper}. Pass it plain, and wrap the result instead.")
        try:
            array = as_numbers(key, leaf)
        except TypeError:  # text, random keys and other objects
            continue
        if array.ndim and array.shape[: len(leading)] != leading:
            raise ValueError(
                f"{key!r} has shape {array.shape}, but done has shape {leading}. Give it the same "
                "leading axes, or pass a scalar if it holds for every environment."
            )
        yield key, array if array.ndim else namespace(array).broadcast_to(array, leading)


def _same_shape(named: list[tuple[str, Any]]) -> list[Array]:
    arrays = [as_numbers(what, value) for what, value in named]
    for (what, _), array in zip(named, arrays, strict=True):
        if array.shape != arrays[0].shape:
            raise ValueError(
                f"{what} has shape {array.shape}, but the first has shape "
                f"{arrays[0].shape}. Pass one value for each environment."
            )
    return arrays
