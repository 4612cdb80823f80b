"""Means that go wrong in float32 or int32, in each library."""

from typing import Any

import jax
import jax.numpy as jnp
import timing
from peers import LIBRARIES, Means


def mean_after(means: Means, times: int, values: Any, mask: Any = None) -> str:
    def feed(state: Any, values: Any) -> Any:
        return jax.lax.fori_loop(0, times, lambda _, s: means.update(s, {"x": values}, mask), state)

    return f"{float(means.readers[0](jax.jit(feed)(means.init(), values))['x']):.7g}"


def main() -> None:
    probes = {
        "0.1 logged 3e7 times (0.1)": (30_000_000, jnp.full(1, 0.1)),
        "2^31 + 2^20 ones (1)": (2**11 + 1, jnp.ones(2**20)),
        "[1, 3, NaN], the NaN masked (2)": (1, jnp.array([1, 3, jnp.nan]), jnp.arange(3) < 2),
        "the same, by a mask of floats (2)": (
            1,
            jnp.array([1, 3, jnp.nan]),
            jnp.array([1.0, 1, 0]),
        ),
        "no data (NaN)": (0, jnp.ones(1)),
    }
    libraries = {name: make(["x"]) for name, make in LIBRARIES.items() if name != "dict"}
    rows = [
        [name, *(mean_after(means, *probe) for means in libraries.values())]
        for name, probe in probes.items()
    ]
    timing.show("Accuracy", ["Mean of (truth)", *libraries], rows)
