"""What taps add to a train step that is compiled for H100s: launches, traffic and collectives.

Nothing is run. On an H100, a launch takes about 1.7 µs, and 3 GB of traffic 1 ms.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import timing
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm

LAYERS, BATCH, LENGTH, WIDTH, HEADS = 12, 16, 1024, 768, 12
WIDE = 4 * WIDTH

Params = dict[str, jax.Array]
Probe = Callable[[str, jax.Array], jax.Array]  # is given each of a layer's activations


class Cost(NamedTuple):
    launches: int = 0
    traffic: int = 0  # bytes
    collectives: int = 0  # in loops

    def less(self, other: "Cost") -> "Cost":
        return Cost(*np.subtract(self, other).tolist())


def size_of(types: str) -> int:
    arrays = re.findall(r"(pred|[a-z]+(\d+))\w*\[([\d,]*)\]", types)
    lengths = (math.prod(map(int, re.findall(r"\d+", shape))) for *_, shape in arrays)
    return sum(int(bits or 8) // 8 * n for (_, bits, _), n in zip(arrays, lengths, strict=True))


def cost(program: jax.stages.Compiled) -> Cost:
    """A loop's body counts once for each turn. A slice of a stack of layers counts as one layer."""
    text = program.as_text()
    bodies = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE))

    def of(name: str, turns: int) -> np.ndarray:
        lines = re.findall(r"(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)", bodies[name])
        types, total = {result: each for result, each, *_ in lines}, np.zeros(3, int)
        for _, result, kind, operands, rest in lines:
            if kind == "while":
                body, count = re.findall(r'body=(%[^\s,]+).*?"n":"(\d+)"', rest)[0]
                total += int(count) * of(body, int(count))
            elif kind in ("fusion", "fusion-start", "custom-call", "sort", "copy"):
                moved = " ".join([result, *(types[x] for x in re.findall(r"%[\w.-]+", operands))])
                stacks = rf"\[{LAYERS},(?=\d+,)" if turns > 1 else r"$^"
                total += 1, size_of(re.sub(stacks, "[", moved)), 0
            elif (
                re.match("all-|collective-|reduce-scatter|async-start", kind) and "done" not in kind
            ):
                total += 1, 0, turns > 1
        return total

    return Cost(*of("ENTRY", 1).tolist())


def normalized(x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)


def transformer(probe: Probe, x: jax.Array, w: Params) -> jax.Array:
    heads = (normalized(x) @ w["qkv"]).reshape(*x.shape[:2], 3, HEADS, -1)
    attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
    x += probe("attention", attended.reshape(x.shape) @ w["mix"])
    units = probe("units", jax.nn.relu(normalized(x) @ w["up"]))
    return probe("output", x + probe("mlp", units @ w["down"]))


def gated(probe: Probe, x: jax.Array, w: Params) -> jax.Array:
    """A gated MLP that mixes neighbouring tokens, and is computed again in the backward pass."""

    @jax.checkpoint
    def block(x: jax.Array) -> jax.Array:
        mixed = probe("attention", normalized(x + jnp.roll(x, 1, axis=1)))
        units = probe("units", jax.nn.silu(mixed @ w["gate"]) * (mixed @ w["up"]))
        return probe("output", x + probe("mlp", units @ w["down"]))

    return block(x)


MLP = {"up": (WIDTH, WIDE), "down": (WIDE, WIDTH)}
MODELS = {
    transformer: {"qkv": (WIDTH, 3 * WIDTH), "mix": (WIDTH, WIDTH), **MLP},
    gated: {"gate": (WIDTH, WIDE), **MLP},
}
SIZES = {"output": WIDTH, "units": WIDE, "mlp": WIDTH, "attention": WIDTH}


class Logging(NamedTuple):
    """Each of the first `places` activations is tapped, and so is its gradient."""

    metric: jm.Metric | None = None
    places: int = 0
    watches: bool = False

    def probe(self, name: str, x: jax.Array) -> jax.Array:
        if name in list(SIZES)[: self.places]:
            jm.tap(name, x, self.metric, by_iteration=True)
            return jm.tap_grad(f"{name}_grad", x, self.metric, by_iteration=True)
        return x


class Layout(NamedTuple):
    """How a step is sharded. Weights are cut along their wide axis, if the mesh has `model`."""

    mesh: Mesh
    is_manual: bool = False

    def spec(self, shape: tuple[int, ...]) -> P:
        return P(
            *("model" if size == WIDE and self.mesh.shape["model"] > 1 else None for size in shape)
        )


def step_cost(model: Callable[..., jax.Array], logging: Logging, layout: Layout) -> Cost:
    optimizer = optax.adamw(1e-4)
    if logging.watches:
        optimizer = jm.watch(optimizer, stacked="layers")
    layer: Callable[..., jax.Array] = functools.partial(model, logging.probe)
    if layout.is_manual:
        layer = jax.shard_map(
            layer, mesh=layout.mesh, in_specs=(P("data"), P()), out_specs=P("data")
        )

    def loss(params: dict[str, Params], x: jax.Array) -> jax.Array:
        halves = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params["layers"])
        return jnp.mean(
            jax.lax.scan(lambda x, w: (layer(x, w), None), x, halves)[0].astype(float) ** 2
        )

    def step(state: Any, x: jax.Array) -> Any:
        updates, moments = optimizer.update(jax.grad(loss)(state[0], x), state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    def placed(x: jax.ShapeDtypeStruct, spec: P | None = None) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(layout.mesh, spec or layout.spec(x.shape))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    shapes = MODELS[model].items()
    params = {
        "layers": {n: jax.ShapeDtypeStruct((LAYERS, *shape), "float32") for n, shape in shapes}
    }
    state = jax.tree.map(placed, (params, jax.eval_shape(optimizer.init, params)))
    x = placed(jax.ShapeDtypeStruct((BATCH, LENGTH, WIDTH), "bfloat16"), P("data"))
    collected = jm.collect(step, locate=logging.places > 0)
    metrics = jax.tree.map(placed, jax.eval_shape(collected, jm.Metrics(), state, x)[1])
    return cost(jax.jit(collected, donate_argnums=(0, 1)).lower(metrics, state, x).compile())


def mesh_of(
    devices: Sequence[jax.Device], shape: tuple[int, int], kind: AxisType = AxisType.Auto
) -> Mesh:
    return Mesh(np.reshape(devices[: math.prod(shape)], shape), ("data", "model"), (kind, kind))


def each_tap(added: Cost, places: int, devices: int) -> list[str]:
    """Launches, and traffic in units of the device's share of the tapped values."""
    values = 2 * 2 * LAYERS * BATCH * LENGTH * sum(list(SIZES.values())[:places]) / devices
    return [f"{added.launches / (2 * places * LAYERS):.1f}", f"{added.traffic / values:.2f}"]


def on_one_device(devices: Sequence[jax.Device]) -> None:
    layout, taps, whole = Layout(mesh_of(devices, (1, 1))), [], []
    for model in MODELS:
        bare = step_cost(model, Logging(), layout)
        for metric, places in itertools.product((jm.Magnitude(), jm.Summary()), (1, 4)):
            added = step_cost(model, Logging(metric, places), layout).less(bare)
            taps.append([model.__name__, metric, 2 * places, *each_tap(added, places, 1)])
        added = step_cost(model, Logging(jm.Magnitude(), 1, watches=True), layout).less(bare)
        whole.append([model.__name__, bare.launches, added.launches, f"{added.traffic / 1e9:.2f}"])
    header = ["Layer", "Metric", "Taps in a layer", "Launches", "Reads of the value"]
    timing.show("What each tap adds, with locate: compiled for an H100, not run", header, taps)
    header = ["Layer", "Launches with no logging", "Added launches", "Added GB"]
    timing.show("Each layer's output and gradient, watch and locate", header, whole)


def on_four_devices(devices: Sequence[jax.Device]) -> None:
    layouts = {
        "the batch, on Auto axes": Layout(mesh_of(devices, (4, 1))),
        "the batch, on Explicit axes": Layout(mesh_of(devices, (4, 1), AxisType.Explicit)),
        "the batch, in a shard_map": Layout(mesh_of(devices, (4, 1)), is_manual=True),
        "the batch and the MLP's units, on Auto axes": Layout(mesh_of(devices, (2, 2))),
    }
    rows = []
    for name, layout in layouts.items():
        bare = step_cost(gated, Logging(), layout)
        for metric in (jm.Magnitude(), jm.Quantiles()):
            added = step_cost(gated, Logging(metric, 4), layout).less(bare)
            rows.append([name, metric, *each_tap(added, 4, 4), f"{added.collectives / LAYERS:g}"])
    header = ["Sharded", "Metric", "Launches a tap", "Reads", "Added collectives in a layer"]
    timing.show("Eight taps in each layer, on four H100s: compiled, not run", header, rows)


def report(devices: Sequence[jax.Device]) -> None:
    """Prints the tables, given four H100s to compile for."""
    on_one_device(devices)
    on_four_devices(devices)
