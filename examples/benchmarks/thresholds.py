"""What each of the reductions' thresholds is worth: an update without it, over one with it.

A threshold stays only if it saves a fifth of something. With the CUDA plugin, as for `programs`,
the table also has the launches of the same update compiled for an H100. A TPU's thresholds and
the sizes of a GPU's strips and tables are not here, since only those devices can judge them.
"""

import importlib.util
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import h100
import jax
import jax.numpy as jnp
import numpy as np
import tapped_programs
import timing

import jaxmetrics as jm
from jaxmetrics.core.reductions import cpu, passes
from jaxmetrics.stats import by, ring, tally
from jaxmetrics.stats.tasks import ranking

NEVER = 2**60
STEPS = 64  # of a small update, whose time would be lost in that of a call


class Case(NamedTuple):
    """A threshold, the value that switches it off, and an update on the side that it serves."""

    module: ModuleType
    name: str
    off: int
    metric: jm.Metric
    shape: tuple[int, ...]
    codes: int = 0  # how many different ones there are in the value `g`
    is_one_code: bool = False


def bins(count: int) -> jm.Histogram:
    return jm.Histogram(np.linspace(-4, 4, count + 1))


CASES = [
    Case(cpu, "_ONE_THREAD", NEVER, jm.Summary(), (2**22,)),
    Case(cpu, "_ONE_THREAD", 0, jm.Mean(), (4096,)),
    Case(cpu, "_MOST_STRANDS", NEVER, bins(32), (2**22,)),
    Case(cpu, "_PARTS", 1, bins(256), (2**22,)),
    Case(cpu, "_WORTH_PARTS", 0, jm.Quantiles(), (4096,)),
    Case(passes, "_FEW", 0, jm.Summary(shape=64), (8, 64)),
    Case(passes, "FEW_GROUPS", 0, jm.By("g", jm.Mean(), 2), (2**20,), 2),
    Case(passes, "_FEW_TESTS", 0, jm.By("g", jm.Summary(), 48), (4096,), 48),
    Case(tally, "_FEW_CELLS", 0, bins(8), (2**22,)),
    Case(tally, "_MANY_OBSERVATIONS", 0, bins(32), (64,)),
    Case(tally, "_CELLS_PER_OBSERVATION", NEVER, jm.Quantiles(), (32,)),
    Case(by, "_SMALL_STATE", 0, jm.By("g", jm.Summary(), 48), (256,), 48, is_one_code=True),
    Case(ring, "_SMALL_RING", 0, jm.Window(100), (16,)),
    Case(ranking, "_FEW_CLASSES", 0, jm.Accuracy("x", "g"), (65_536, 10), 10),
]


class Built(NamedTuple):
    run: Callable[[], Any]
    compile_seconds: float
    temporary_bytes: int
    launches: str


def built(case: Case, gpu: jax.Device | None) -> Built:
    rng, steps = np.random.default_rng(0), 1 if np.prod(case.shape) > 2**16 else STEPS
    values = {"x": jnp.asarray(rng.normal(size=(steps, *case.shape)), np.float32)}
    if case.codes:
        size = (steps,) if case.is_one_code else (steps, case.shape[0])
        values["g"] = jnp.asarray(rng.integers(case.codes, size=size))

    def updates(metrics: jm.Metrics, values: dict[str, jax.Array]) -> jm.Metrics:
        return jax.lax.scan(lambda state, each: (state.update(each), None), metrics, values)[0]

    jax.clear_caches()
    metrics, start = jm.Metrics({"x": case.metric}), time.perf_counter()
    program = jax.jit(updates).lower(metrics, values).compile()
    seconds, launches = time.perf_counter() - start, ""
    if gpu is not None:
        cost = tapped_programs.cost(h100.compiled(gpu, updates, metrics, values))
        launches = f"{cost.launches / steps:.0f}"
    temporary = program.memory_analysis().temp_size_in_bytes
    return Built(lambda: program(metrics, values), seconds, temporary, launches)


def row(case: Case, gpu: jax.Device | None) -> list[str]:
    on = built(case, gpu)
    with mock.patch.object(case.module, case.name, case.off):
        off = built(case, gpu)
    np.testing.assert_allclose(*(jax.tree.leaves(jm.summarize(x.run())) for x in (on, off)), 1e-6)
    times = timing.take_turns({"on": on.run, "off": off.run})
    return [
        case.name,
        f"{type(case.metric).__name__} of {case.shape}",
        f"{timing.ratio(times['off'], times['on']):.2f}",
        f"{off.compile_seconds / on.compile_seconds:.2f}",
        f"{on.temporary_bytes >> 10:,}; {off.temporary_bytes >> 10:,}",
        f"{on.launches}; {off.launches}" if gpu else "",
    ]


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    gpu = h100.h100s(1)[0] if importlib.util.find_spec("jax_cuda12_plugin") else None
    header = ["Threshold", "Update", "CPU time", "Compile time"]
    header += ["KiB of temporaries, with; without", "H100 launches, with; without"]
    timing.show("An update without each threshold", header, [row(case, gpu) for case in CASES])
