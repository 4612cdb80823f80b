"""Steps that tap, against the same steps with a state threaded by hand."""

import functools
from collections.abc import Callable
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import timing

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten

LAYERS, WIDTH, MICROBATCHES, BATCH = 8, 256, 4, 64
ENVS, STEPS = 1024, 128
KEYS = 100
ROUNDS, COMPILES = 101, 3

CARTPOLE, _ = gymnax.make("CartPole-v1")
TRACKED = jm.episodes.Tracked(CARTPOLE)

# Each workload takes the state and a way to log to it, so that its contenders share their code.
Log = Callable[[Any, dict[str, Any]], Any]


def by_tap(_: None, values: dict[str, Any]) -> None:
    for key, value in values.items():
        jm.tap(key, value)


def train(log: Log, metrics: Any, kernels: jax.Array, batches: jax.Array) -> tuple[Any, Any]:
    """Accumulated gradients of a scan over layers under remat."""

    @jax.checkpoint
    def layer(carry: Any, kernel: jax.Array) -> Any:
        x, metrics = carry
        hidden = jax.nn.relu(x @ kernel)
        return (x + hidden, log(metrics, {"square": hidden**2, "dead": hidden == 0})), None

    def loss(kernels: jax.Array, x: jax.Array, metrics: Any) -> Any:
        (x, metrics), _ = jax.lax.scan(layer, (x, metrics), kernels)
        return jnp.mean(x**2), log(metrics, {"loss": jnp.mean(x**2)})

    def add(carry: Any, x: jax.Array) -> Any:
        grads, metrics = jax.grad(loss, has_aux=True)(kernels, x, carry[1])
        return (carry[0] + grads, metrics), None

    return jax.lax.scan(add, (jnp.zeros_like(kernels), metrics), batches)[0]


def scalars(log: Log, metrics: Any, x: jax.Array) -> tuple[Any, Any]:
    """A loop that does nothing but log."""

    def step(metrics: Any, row: jax.Array) -> Any:
        return log(metrics, {f"key{n}": row[n] for n in range(KEYS)}), None

    return (), jax.lax.scan(step, metrics, x)[0]


def rollout(log: Log, metrics: Any, key: jax.Array) -> tuple[Any, Any]:
    """A random policy, on `Tracked` or beside an `Episodes`."""
    env = TRACKED if log is by_tap else CARTPOLE
    episodes = jm.Episodes(ENVS, autoreset="same_step")

    def step(carry: Any, key: jax.Array) -> Any:
        state, episodes, metrics = carry
        keys = jax.random.split(key, ENVS + 1)
        actions = jax.random.randint(keys[0], (ENVS,), 0, 2)
        obs, state, reward, done, truncated, _ = jax.vmap(env.step)(keys[1:], state, actions)
        if metrics is not None:
            episodes, finished = episodes.step(reward, done, truncated=truncated)
            metrics = log(metrics, {"episode": finished})
        return (state, episodes, metrics), (obs, reward, done)

    start = jax.vmap(env.reset)(jax.random.split(key, ENVS))[1], episodes, metrics
    (_, _, metrics), transitions = jax.lax.scan(step, start, jax.random.split(key, STEPS))
    return transitions, metrics


def compare(workload: Callable[..., Any], *arguments: Any) -> list[str]:
    def tapping(*arguments: Any) -> Any:
        return workload(by_tap, None, *arguments)[0]

    steps = {"taps": jm.collect(tapping), "hand": functools.partial(workload, jm.Metrics.update)}
    metrics = jm.Metrics().declare(jax.eval_shape(steps["taps"], jm.Metrics(), *arguments)[1])
    runs = {name: functools.partial(jax.jit(f), metrics, *arguments) for name, f in steps.items()}
    ours, theirs = (flatten(jm.summarize(run()[1])) for run in runs.values())
    np.testing.assert_allclose(list(ours.values()), [theirs[key] for key in ours], rtol=1e-6)

    times = timing.take_turns(runs, ROUNDS)
    compiles: dict[str, list[float]] = {name: [] for name in steps}
    for name in [*steps] * COMPILES:
        compiles[name].append(timing.compile_seconds(steps[name], metrics, *arguments))
    return [
        cell
        for each in (times, compiles)
        for cell in (timing.duration(each["hand"]), f"{timing.ratio(*each.values()):.3f}")
    ]


def unrolled(taps: int, shape: tuple[int, ...]) -> list[str]:
    """How long a model with no loop takes to compile, with two `Summary` taps in each layer."""

    def model(log: Callable[[str, jax.Array], Any], kernels: jax.Array, x: jax.Array) -> Any:
        logged = []
        for layer, kernel in enumerate(kernels):
            logged.append(log(f"{layer}/linear", x := x @ kernel))
            logged.append(log(f"{layer}/output", x := jnp.tanh(x)))
        return x, logged

    def by_hand(_: str, x: jax.Array) -> Any:
        return x.mean(), x.std(), x.min(), x.max(), (x != 0).sum()

    def tap(key: str, x: jax.Array) -> None:
        jm.tap(key, x, jm.Summary())

    arguments = jnp.ones((taps // 2, shape[-1], shape[-1])), jnp.ones(shape)
    step = jm.collect(functools.partial(model, tap), locate=True)
    metrics = jm.Metrics().declare(jax.eval_shape(step, jm.Metrics(), *arguments)[1])
    plain = timing.compile_seconds(functools.partial(model, by_hand), *arguments)
    ours = timing.compile_seconds(step, metrics, *arguments)
    return [f"{taps}", f"{shape}", f"{plain:.1f} s", f"{ours:.1f} s", f"{ours / plain:.1f}"]


def main() -> None:
    random = np.random.default_rng(0)
    kernels = jnp.float32(random.normal(size=(LAYERS, WIDTH, WIDTH)) / WIDTH)
    batches = jnp.float32(random.normal(size=(MICROBATCHES, BATCH, WIDTH)))

    def program(log: Log) -> str:
        return jax.jit(lambda *arrays: train(log, None, *arrays)).lower(kernels, batches).as_text()

    assert program(by_tap) == program(lambda metrics, values: None)
    rows = [
        [f"{LAYERS} layers, remat, accumulated gradients", *compare(train, kernels, batches)],
        [f"{ENVS} CartPoles, Tracked", *compare(rollout, jax.random.key(0))],
        [f"{KEYS} scalars in a scan", *compare(scalars, jnp.ones((STEPS, KEYS)))],
    ]
    header = ["Step", "Time by hand", "Collected", "Compile by hand", "Collected"]
    timing.show("Collected steps, as ratios to a state threaded by hand", header, rows)
    print("Outside collect, the program's text is the same as with no taps.")
    # Values of up to 2^16 elements share their kernels, and larger ones do not.
    rows = [unrolled(taps, shape) for shape in ((8, 64, 128), (16, 64, 128)) for taps in (100, 800)]
    header = ["Taps", "Shape", "Plain jnp", "Collected", "Ratio"]
    timing.show("Compiling unrolled layers, with locate", header, rows)
