"""Small real trainings, in which a fault can be planted. `diagnosis.py` lists them."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmetrics as jm

WIDTH, LAYERS, LENGTH, CLASSES = 32, 6, 24, 10
STEPS, FAULT_STEP = 600, 300
TEXT = np.frombuffer("".join(topics.values()).encode("ascii", "ignore"), np.uint8)
CODE = np.frombuffer(Path(dataclasses.__file__).read_text().encode("ascii", "ignore"), np.uint8)

Batch = tuple[np.ndarray, np.ndarray]
Data = Callable[[np.random.Generator, int], Batch]  # from a step's number


class Apply(nn.Module):
    """A function as a module, so that `instrument` sees its output."""

    function: Callable[..., jax.Array]

    def __call__(self, *arguments: jax.Array) -> jax.Array:
        return self.function(*arguments)


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        query, key, value = jnp.split(nn.Dense(3 * WIDTH, name="qkv")(x), 3, -1)
        logits = Apply(jnp.matmul, name="logits")(query / WIDTH**0.5, key.mT)
        weights = nn.softmax(logits, where=np.tri(LENGTH, dtype=bool))
        return nn.Dense(WIDTH, name="out")(weights @ value)


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = Apply(nn.relu, name="relu")(nn.Dense(2 * WIDTH, name="up")(x))
        return nn.Dense(WIDTH, name="out")(hidden)


class Block(nn.Module):
    norm_first: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
        for name, branch in (("norm1", Attention(name="attention")), ("norm2", Mlp(name="mlp"))):
            norm = nn.LayerNorm(name=name)
            x = x + branch(norm(x)) if self.norm_first else norm(x + branch(x))
        return x, None


class Transformer(nn.Module):
    norm_first: bool = True

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        places = self.param("places", nn.initializers.normal(0.1), (LENGTH, WIDTH))
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        blocks = nn.scan(Block, length=LAYERS, **axes)(self.norm_first, name="blocks")
        x, _ = blocks(nn.Embed(128, WIDTH)(tokens) + places)
        return nn.Dense(128, name="head")(nn.LayerNorm()(x))


class Perceptron(nn.Module):
    """Unrolled, with no residuals. Its head is just the last of its `Dense` layers."""

    activation: Callable[[jax.Array], jax.Array]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        start = (
            nn.initializers.he_normal()
            if self.activation is nn.relu
            else nn.linear.default_kernel_init
        )
        for _ in range(LAYERS):
            x = Apply(self.activation)(nn.Dense(WIDTH, kernel_init=start)(x))
        return nn.Dense(CLASSES)(x)


def passages(random: np.random.Generator, _: int, text: np.ndarray = TEXT, size: int = 8) -> Batch:
    rows = text[random.integers(len(text) - LENGTH, size=(size, 1)) + np.arange(LENGTH + 1)]
    return np.int32(rows[:, :-1]), np.int32(rows[:, 1:])


def clusters(random: np.random.Generator, _: int, size: int = 64, blur: float = 1.0) -> Batch:
    centres = np.random.default_rng(0).normal(size=(3 * CLASSES, 16))
    chosen = random.integers(len(centres), size=size)
    points = centres[chosen] + blur * random.normal(size=(size, 16))
    return np.float32(points), np.int32(chosen % CLASSES)


MODELS: dict[str, tuple[nn.Module, Data]] = {
    "pre-norm": (Transformer(), passages),
    "post-norm": (Transformer(norm_first=False), passages),
    "relu": (Perceptron(nn.relu), clusters),
    "tanh": (Perceptron(nn.tanh), clusters),
}


class Change(NamedTuple):
    """What a step does to the parameters whose path has `path`, in a scanned `layer` or in all."""

    path: str
    layer: int | None = None
    gain: float = 1.0
    shift: float = 0.0
    rate: float = 1.0  # a factor on their learning rate
    steps: range = range(FAULT_STEP, FAULT_STEP + 100)


@dataclasses.dataclass(frozen=True)
class Training:
    model: str
    seed: int = 0
    rate: Callable[[int], Any] = lambda _: 3e-3
    adam: bool = True  # or else momentum
    data: Data | None = None
    changes: tuple[Change, ...] = ()
    steps: int = STEPS
    report_every: int = 5
    tap_every: int = 1  # the steps in between skip the model's keys
    pretraining: int = 0  # steps on the model's usual data, before the log begins
    restart_at: int | None = None  # from a checkpoint 50 steps earlier, with no optimizer state

    def log_to(self, folder: Path) -> None:
        model, usual = MODELS[self.model]
        random = np.random.default_rng(self.seed)
        params = jax.jit(model.init)(jax.random.key(self.seed), usual(random, 0)[0])
        if self.pretraining:
            before = Training(
                self.model, rate=lambda n: 2e-3 * min(n / 100, 1), steps=self.pretraining
            )
            params = before._train(params, range(before.steps), random, [])
        if self.restart_at is None:
            self._train(params, range(self.steps), random, [jm.writers.Jsonl(folder)])
            return
        saved = self.restart_at - 50
        params = self._train(params, range(saved), random, [jm.writers.Jsonl(folder)])
        for end in (self.restart_at, self.steps):
            writer = jm.writers.Jsonl(folder, resume_step=saved)
            self._train(params, range(saved, end), random, [writer])

    def _train(self, params: Any, steps: range, random: np.random.Generator, writers: list) -> Any:
        optimizer, full, light = _steps_of(self.model, self.adam)
        data, moments = self.data or MODELS[self.model][1], optimizer.init(params)
        changed = functools.cache(functools.partial(_effects, params))
        arguments = params, moments, data(random, 0), 0.0, changed(())
        metrics = jm.Metrics().declare(jax.eval_shape(full, jm.Metrics(), *arguments)[1])
        with jm.Reporter(writers or [jm.writers.Memory()]) as reporter:
            for step in steps:
                effects = changed(tuple(each for each in self.changes if step in each.steps))
                arguments = params, moments, data(random, step), float(self.rate(step)), effects
                (params, moments), metrics = (light if step % self.tap_every else full)(
                    metrics, *arguments
                )
                if (step + 1) % self.report_every == 0:
                    metrics = reporter.report(metrics, step + 1)
        return params


def _effects(params: Any, changes: tuple[Change, ...]) -> Any:
    """The gain, the shift and the rate of every parameter."""

    def of_array(path: Any, array: jax.Array) -> jax.Array:
        effects = np.stack([np.full(array.shape, each, np.float32) for each in (1, 0, 1)])
        for change in changes:
            if change.path in jax.tree_util.keystr(path, simple=True, separator="/"):
                rows = effects if change.layer is None else effects[:, change.layer]
                rows[0], rows[1], rows[2] = change.gain, change.shift, change.rate
        return jnp.asarray(effects)

    return jax.tree.map_with_path(of_array, params)


@functools.cache
def _steps_of(name: str, adam: bool) -> tuple[Any, Any, Any]:
    model = MODELS[name][0]
    stacked = {"stacked": "params/blocks"} if isinstance(model, Transformer) else {}
    optimizer = jm.watch(optax.scale_by_adam() if adam else optax.trace(0.9), **stacked)

    def loss(params: Any, inputs: jax.Array, labels: jax.Array) -> jax.Array:
        logits = jm.instrument(model.apply)(params, inputs)
        return jm.tap(
            "loss", optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        ).mean()

    def step(params: Any, moments: Any, batch: Batch, rate: float, effects: Any) -> Any:
        params = jax.tree.map(lambda x, effect: x * effect[0] + effect[1], params, effects)
        updates, moments = optimizer.update(jax.grad(loss)(params, *batch), moments, params)
        params = jax.tree.map(
            lambda x, u, effect: x - rate * effect[2] * u, params, updates, effects
        )
        return params, moments

    return optimizer, jax.jit(jm.collect(step)), jax.jit(jm.collect(step, skip="model"))
