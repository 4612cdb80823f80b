"""Recognizes layered quantities, so that every view can show a model's layers as one thing.

A scanned model gives a vector with an element for each layer, which a log reads back as the keys
`hidden/0`, `hidden/1` and so on. An unrolled model gives keys that differ in one number, such as
`h/0/mlp` and `h/1/mlp`, or `Dense_0` and `Dense_1`. `layered` finds both among the keys of a log,
and `layered_results` finds the same ones in a record that is being written.
"""

import collections
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxmetrics.results.kinds import Result
from jaxmetrics.results.writable import indexed

_WHOLE_NUMBER = re.compile(r"(?<![0-9])(?<![0-9]\.)[0-9]++(?!\.[0-9])")  # so not those of `q0.5`


class Layered(NamedTuple):
    """One quantity, of which every layer has a value.

    Attributes:
        name: A vector's key, or else the keys with `*` for their number, as in `h/*/mlp`.
        layers: The layers' numbers, in rising order. They may have gaps.
        keys: The key of each layer's curve.
    """

    name: str
    layers: tuple[int, ...]
    keys: tuple[str, ...]


class _Around(NamedTuple):
    """The texts on the two sides of a number in a key."""

    before: str
    after: str

    @property
    def is_whole_part(self) -> bool:
        return self.before[-1:] in ("", "/") and self.after[:1] in ("", "/")

    @property
    def is_element(self) -> bool:
        return self.before.endswith("/") and not self.after

    @property
    def counts_outputs(self) -> bool:
        """Whether the number is a place in the tuple that an instrumented module returns."""
        return self.before.endswith(("/output/", "/output_grad/")) and bool(self.after)


def layered(keys: Iterable[str]) -> list[Layered]:
    """The layered quantities among the keys of single numbers, by name. No key is in two of them.

    Of several numbers in a key, the layer is the index in a vector, or else the first that counts
    layers. So `Block_3/Dense_1` is layer 3 of `Block_*/Dense_1`.
    """
    free = set(keys)
    families: dict[_Around, dict[int, str]] = collections.defaultdict(dict)
    for key in sorted(free):
        for number in _WHOLE_NUMBER.finditer(key):
            families[_Around(key[: number.start()], key[number.end() :])][int(number[0])] = key

    def precedence(around: _Around) -> tuple[bool, bool, int]:
        is_pair = len(families[around]) <= 2  # such as two towers, each with many layers
        return not around.is_element, is_pair, len(around.before)

    found = []
    for around in sorted(families, key=precedence):
        members = {layer: key for layer, key in families[around].items() if key in free}
        unnumbered = around.before.removesuffix("_") + around.after
        if around.before.endswith("_") and around.after and 1 in members and unnumbered in free:
            members.setdefault(0, unnumbered)  # Haiku counts `linear`, `linear_1`, `linear_2`
        layers = tuple(sorted(members))
        if len(layers) < 2 or around.counts_outputs:
            continue
        if around.is_whole_part or _count_layers(layers):
            name = around.before[:-1] if around.is_element else "*".join(around)
            found.append(Layered(name, layers, tuple(members[layer] for layer in layers)))
            free.difference_update(members.values())
    return sorted(found, key=lambda quantity: in_number_order(quantity.name))


def layered_results(results: Mapping[str, Result]) -> Iterator[tuple[Layered, np.ndarray]]:
    """The layered quantities among a record's `results_of`, each with a float for every layer.

    The last axis of an array counts its layers, as that of a tap by iteration does.
    """
    scalars = tuple(key for key, result in results.items() if result.kind == "scalar")
    for quantity in _layered_scalars(scalars):
        yield quantity, np.array([results[key].value for key in quantity.keys], float)
    for key, result in results.items():
        if result.kind == "array" and result.value.shape[-1] > 1:
            for index in np.ndindex(result.value.shape[:-1]):
                vector = result.value[index].astype(float)
                yield _vector(indexed(key, index), len(vector)), vector


def in_number_order(name: str) -> str:
    """A sort key for keys and names, by which `h/2` comes before `h/10`."""
    return re.sub(r"(?<![0-9])(?<![0-9]\.)[0-9]+", lambda whole: whole[0].zfill(12), name)


def _count_layers(numbers: tuple[int, ...]) -> bool:
    """Whether numbers in names count something, as those of `top1`, `top5` and `top10` do not."""
    has_most = len(numbers) > 2 / 3 * (numbers[-1] - numbers[0] + 1)
    is_every_nth = len(set(np.diff(numbers))) == 1 and numbers[0] < 10
    return (len(numbers) >= 3 and has_most) or (len(numbers) >= 4 and is_every_nth)


# A run's records have a few sets of keys, again and again.
_layered_scalars = functools.lru_cache(maxsize=16)(layered)


@functools.lru_cache(maxsize=4096)
def _vector(key: str, size: int) -> Layered:
    return Layered(key, tuple(range(size)), tuple(indexed(key, (layer,)) for layer in range(size)))
