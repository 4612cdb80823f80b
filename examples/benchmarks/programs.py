"""What the compiler makes of each metric: kernels, loops, temporaries and what it gathers.

Nothing is run. With the CUDA plugin installed, XLA's GPU compiler needs no GPU either:

    pip install "jax-cuda12-plugin==0.10.*" nvidia-cuda-nvcc-cu12 nvidia-cuda-runtime-cu12
"""

import importlib.util
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import h100_catalogue
import jax
import numpy as np
import tapped_programs
import timing
from h100 import compiled, h100s, placed
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm

SHAPE, DEVICES = (24, 2048, 8192), 4
CUTS = [P(("x", "y")), P(None, ("x", "y")), P(None, None, ("x", "y")), P("x", None, "y")]
METRICS = {
    "Sum": (jm.Sum(), "bfloat16"),
    "Mean": (jm.Mean(), "bfloat16"),
    "Min": (jm.Min(), "bfloat16"),
    "Max": (jm.Max(), "bfloat16"),
    "Counter": (jm.Counter(), "int16"),
    "Summary": (jm.Summary(), "bfloat16"),
    "Magnitude": (jm.Magnitude(), "bfloat16"),
    "Ema": (jm.Ema(), "bfloat16"),
    "Histogram, 33 edges": (jm.Histogram(np.linspace(-4, 4, 33)), "bfloat16"),
    "Histogram, 257 edges": (jm.Histogram(np.linspace(-4, 4, 257)), "bfloat16"),
    "Quantiles": (jm.Quantiles(), "bfloat16"),
    "Categories": (jm.Categories(tuple("abcdefgh")), "int16"),
    "Heatmap, 64 x 64": (jm.Heatmap((64, 64)), "int16"),
}


def value_for(name: str, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    metric, dtype = METRICS[name]
    return jax.ShapeDtypeStruct(shape + (2,) * isinstance(metric, jm.Heatmap), dtype)


def largest_exchange(program: jax.stages.Compiled) -> int:
    """The most elements in one result of a collective."""
    lines = re.findall(r"= (.*?) (?:all-\w+|collective-permute)[\w-]*\(", program.as_text())
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(lines))
    return max((math.prod(map(int, re.findall(r"\d+", each))) for each in shapes), default=0)


def sharded(name: str, devices: Sequence[jax.Device]) -> list[str]:
    """The worst over the cuts, which take turns on Auto and Explicit axes."""
    temporary = exchanged = 0
    for kind, cut in zip(itertools.cycle((AxisType.Auto, AxisType.Explicit)), CUTS):
        mesh = Mesh(np.reshape(devices, (2, 2)), ("x", "y"), (kind, kind))
        state = placed(jm.Metrics({"x": METRICS[name][0]}), NamedSharding(mesh, P()))
        value = placed(value_for(name, SHAPE), NamedSharding(mesh, cut))
        program = jax.jit(jm.Metrics.update).lower(state, {"x": value}).compile()
        temporary = max(temporary, program.memory_analysis().temp_size_in_bytes)
        exchanged = max(exchanged, largest_exchange(program))
    return [f"{temporary / (2 * math.prod(SHAPE) / DEVICES):.2g}", f"{exchanged:,}"]


def launches(device: jax.Device, function: Callable[..., Any], *arguments: Any) -> str:
    """Kernels, with each loop's counted as often as it turns."""
    program = compiled(device, function, *arguments)
    has_loop = " while(" in program.as_text()
    return f"{tapped_programs.cost(program).launches}" + " (with a loop)" * has_loop


def kernels(device: jax.Device) -> list[list[str]]:
    def of(metric: jm.Metric, value: jax.ShapeDtypeStruct) -> str:
        return launches(device, jm.Metrics.update, jm.Metrics({"x": metric}), {"x": value})

    shapes = [(), (1024,), (24, 2048, 2048)]
    rows = [[n, *(of(METRICS[n][0], value_for(n, shape)) for shape in shapes)] for n in METRICS]
    for metric in (jm.Last(), jm.Window(100)):
        rows.append([repr(metric), *(of(metric, value_for("Mean", shape)) for shape in shapes)])
    return rows


def scatters(device: jax.Device) -> list[list[str]]:
    """A GPU makes each scattered element an atomic operation, and those on one cell take turns."""
    shape, rows = (24, 2048, 2048), []
    cases = {name: (*METRICS[name], None) for name in list(METRICS)[-5:]}
    for name in ("Mean", "Summary", "Quantiles"):
        for each, codes in {"layer": (), "token": shape[:2], "element": shape}.items():
            by = jm.By("g", METRICS[name][0], 48)
            cases[f"{name}, a code for each {each}"] = by, "bfloat16", codes
    for name, (metric, dtype, codes) in cases.items():
        values = {"x": jax.ShapeDtypeStruct(shape + (2,) * isinstance(metric, jm.Heatmap), dtype)}
        if codes is not None:
            values["g"] = jax.ShapeDtypeStruct(codes, "int8")
        program = compiled(device, jm.Metrics.update, jm.Metrics({"x": metric}), values)
        tables = re.findall(r"= \w+\[([\d,]+)\]\S* scatter\(", program.as_text())
        cells = [math.prod(map(int, each.split(","))) for each in tables]
        temporary = program.memory_analysis().temp_size_in_bytes / 2**20
        rows.append([name, len(cells), f"{min(cells):,}" if cells else "", f"{temporary:.1f} MiB"])
    return rows


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    targets = {"CPU": jax.devices()}
    if importlib.util.find_spec("jax_cuda12_plugin"):
        targets["H100"] = h100s(DEVICES)
    header = [f"{at}: {what}" for at in targets for what in ("temporaries", "exchanged")]
    rows = [[n, *(x for at in targets.values() for x in sharded(n, at))] for n in METRICS]
    timing.show("Sharded values: compiled, not run", ["Metric", *header], rows)
    if "H100" not in targets:
        print("Install the CUDA plugin for the H100's columns and kernel counts.")
        return
    device = targets["H100"][0]
    header = ["Metric", "A scalar", "1,024 values", "10^8 values"]
    timing.show("Kernels in an update: compiled for an H100, not run", header, kernels(device))
    header = ["Metric", "Scatters", "Fewest cells", "Temporaries"]
    timing.show("Scatters of 10^8 values: compiled for an H100, not run", header, scatters(device))
    importlib.import_module("rollouts").report_launches(device)  # its import starts JAX
    tapped_programs.report(targets["H100"])
    h100_catalogue.check(device)
