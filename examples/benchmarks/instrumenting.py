"""`instrument` and `watch` on 48 layers, against the same numbers taken in plain `jnp`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import timing
from flax import linen as nn

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten

LAYERS, MODULES = 48, 8
WIDTH, BATCH = (1024, 8192) if timing.on_accelerator() else (64, 256)
SIZES = "rms", "max_abs", "mean", "zeros"

Tree = Any


class Half(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(x.shape[-1])(nn.relu(nn.Dense(x.shape[-1])(x)))


class Block(nn.Module):
    """With itself, 8 modules."""

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
        return x + Half()(Half()(nn.LayerNorm()(x))), None


class Model(nn.Module):
    is_scanned: bool
    layers: int = LAYERS

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.is_scanned:
            axes = dict.fromkeys(["params", "sizes", "sinks"], 0)
            blocks = nn.scan(Block, axes, split_rngs={"params": True}, length=self.layers)
            return blocks(name="blocks")(x)[0]
        for _ in range(self.layers):
            x, _ = Block()(x)
        return x


def sizes(x: jax.Array) -> jax.Array:
    return jnp.stack([jnp.sqrt(jnp.mean(x**2)), abs(x).max(), x.mean(), (x == 0).mean()])


@jax.custom_vjp
def spied(x: jax.Array, sink: jax.Array) -> jax.Array:
    """`x`. The gradient of `sink` is the sizes of `x`'s gradient."""
    return x


spied.defvjp(lambda x, sink: (x, None), lambda _, grad: (grad, sizes(grad)))


def by_hand(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
    result, module = method(*args, **kwargs), context.module
    if context.method_name != "__call__":
        return result
    if module.is_initializing():
        module.put_variable("sinks", "grad", jnp.zeros(len(SIZES)))
    (output,), structure = jax.tree.flatten(result)
    module.put_variable("sizes", "output", sizes(jax.lax.stop_gradient(output)))
    return jax.tree.unflatten(structure, [spied(output, module.get_variable("sinks", "grad"))])


def steps(model: Model, x: jax.Array) -> tuple[dict[str, Callable[..., Any]], Callable[[], Tree]]:
    """Each kind of `step(variables, x)`, and what makes the variables."""

    def bare(variables: Tree, x: jax.Array, apply: Callable[..., Any] = model.apply) -> Tree:
        return jax.grad(lambda params: jnp.mean(apply({"params": params}, x) ** 2))(
            variables["params"]
        )

    def plain(variables: Tree, x: jax.Array) -> Tree:
        def loss(variables: Tree) -> tuple[jax.Array, Tree]:
            with nn.intercept_methods(by_hand):
                y, found = model.apply(variables, x, mutable="sizes")
            return jnp.mean(y**2), found

        return jax.grad(loss, has_aux=True)(variables)

    def instrumented(variables: Tree, x: jax.Array) -> Tree:
        step = functools.partial(bare, apply=jm.instrument(model.apply))
        return jm.collect(step, locate=True)(variables["metrics"], variables, x)

    def start() -> Tree:
        with nn.intercept_methods(by_hand):
            variables = jax.eval_shape(model.init, jax.random.key(0), x)
        random = np.random.default_rng(0)
        variables = {name: variables[name] for name in ("params", "sinks")}
        return jax.tree.map(lambda a: np.float32(random.normal(0, 0.1, a.shape)), variables)

    return {"bare": bare, "plain": plain, "instrument": instrumented}, start


def compare(model: Model) -> tuple[list[str], jm.Metrics]:
    x = jax.random.normal(jax.random.key(1), (BATCH, WIDTH))
    functions, start = steps(model, x)
    variables = jax.device_put(start())
    shapes = jax.eval_shape(functions["instrument"], variables | {"metrics": jm.Metrics()}, x)
    logging = variables | {"metrics": jm.Metrics().declare(shapes[1])}
    runs, compiles = {}, {}
    for name, function in functions.items():
        arguments = logging if name == "instrument" else variables, x
        jax.clear_caches()
        runs[name] = functools.partial(jax.jit(function), *arguments)
        compiles[name] = timing.seconds(runs[name])

    metrics, (grads, outputs) = runs["instrument"]()[1], runs["plain"]()
    ours = flatten(jm.summarize(metrics)["model"])
    theirs = flatten(outputs["sizes"]) | {
        key.replace("grad", "output_grad"): each for key, each in flatten(grads["sinks"]).items()
    }
    assert sum(map(np.size, ours.values())) == 2 * len(SIZES) * (MODULES * model.layers + 1)
    for key, each in theirs.items():
        np.testing.assert_allclose(ours[f"{key}/rms"], each[..., 0], rtol=1e-3)

    times = timing.take_turns(runs)
    return [
        f"{model.layers} layers, {'scanned' if model.is_scanned else 'unrolled'}",
        timing.duration(times["bare"]),
        *(f"{timing.ratio(times[name], times['bare']):.2f}" for name in ("plain", "instrument")),
        *(f"{seconds:.1f} s" for seconds in compiles.values()),
        f"{compiles['instrument'] / compiles['plain']:.2f}",
    ], metrics


def report_ratio(metrics: jm.Metrics) -> float:
    """A report of these keys, to one in which each of their numbers is a key with a plain mean."""
    found = flatten(jm.summarize(metrics)["model"], "model").items()
    names = [f"{key}/{n}" if np.ndim(x) else key for key, x in found for n in range(np.size(x))]
    means = jm.Metrics(dict.fromkeys(names, jm.Mean())).update(dict.fromkeys(names, 1.0))
    with jm.Reporter([jm.writers.Memory()]) as reporter:
        count = itertools.count()

        def report(state: jm.Metrics) -> None:
            reporter.report(state, step=next(count))
            reporter.flush()

        runs = {
            "ours": functools.partial(report, metrics),
            "means": functools.partial(report, means),
        }
        return timing.ratio(*timing.take_turns(runs).values())


def watching(width: int, batch: int) -> list[str]:
    """Narrow unrolled layers, where the norms weigh most beside the step."""
    model = nn.Sequential([each for _ in range(LAYERS) for each in (nn.Dense(width), nn.tanh)])
    x = jax.random.normal(jax.random.key(1), (batch, width))
    params = model.init(jax.random.key(0), x)

    def step(optimizer: optax.GradientTransformation, state: Tree) -> Tree:
        grads = jax.grad(lambda params: jnp.mean(model.apply(params, x) ** 2))(state[0])
        updates, moments = optimizer.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    plain = optax.adam(1e-3)
    state = params, plain.init(params)
    collected = jm.collect(functools.partial(step, jm.watch(plain)))
    metrics = jm.Metrics().declare(jax.eval_shape(collected, jm.Metrics(), state)[1])
    watched = jax.jit(lambda both: collected(both[1], both[0]))
    times = timing.take_turns(
        {
            "bare": timing.looping(jax.jit(functools.partial(step, plain)), state),
            "watch": timing.looping(watched, (state, metrics)),
        }
    )
    ratio = timing.ratio(times["watch"], times["bare"])
    return [
        f"{LAYERS} layers of {width}, batch {batch}",
        timing.duration(times["bare"]),
        f"{ratio:.2f}",
    ]


def main() -> None:
    rows = []
    for model in (Model(True), Model(False, LAYERS // 8), Model(False)):
        row, metrics = compare(model)
        rows.append([*row, f"{report_ratio(metrics):.2f}"])
    times = ["Bare step", "Plain jnp, to bare", "instrument, to bare"]
    compiles = ["Compile: bare", "plain jnp", "instrument", "instrument, to plain jnp"]
    header = ["Model", *times, *compiles, "Report, to as many means"]
    timing.show(f"Every output and gradient of {MODULES} modules in each layer", header, rows)
    rows = [watching(64, batch) for batch in (32, 256)]
    timing.show("watch, with Adam", ["Model", "Bare step", "Watched, to bare"], rows)
