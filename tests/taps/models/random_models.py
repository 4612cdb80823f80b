"""Random trees of modules, built in each framework and also run by hand.

A plan is `(kind, *children)`. Each kind is one module, whose children are named "a" and "b".
"""

import collections
import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from jaxmetrics.core.keys import join, nest

WIDTH, LAYERS, STEPS = 3, 2, 3
WRAPPERS = ["scan", "time", "remat", "jit", "vmap", "twice"]


def random_plan(random, kinds):
    """A tree that has each of these wrappers once, in which some modules have no parameters."""
    if not kinds:
        return ("dense",) if random.random() < 0.7 else ("pair", ("sine",), ("dense",))
    if len(kinds) > 1 and random.random() < 0.3:
        cut = random.integers(1, len(kinds))
        return "pair", random_plan(random, kinds[:cut]), random_plan(random, kinds[cut:])
    return kinds[0], random_plan(random, kinds[1:])


def children(plan, path, framework):
    names = ["stack/a" if (framework, plan[0]) == ("haiku", "scan") else "a", "b"]
    return [(child, join(path, name)) for child, name in zip(plan[1:], names, strict=False)]


def random_weights(random, plan, path, framework, layers=()):
    """Each dense module's matrix by its path, with an axis for each scan around it."""
    if plan[0] == "dense":
        return {path: jnp.float32(random.normal(size=(*layers, WIDTH, WIDTH)))}
    layers += (LAYERS,) * (plan[0] == "scan")
    found = (random_weights(random, *x, framework, layers) for x in children(plan, path, framework))
    return dict(collections.ChainMap(*found))


def forward(kind, x, w=None, a=None, b=None):
    """What a module computes, unless it needs its framework's own transformations."""
    if kind == "dense":
        return jnp.tanh(x @ w)
    if kind == "sine":
        return jnp.sin(x)
    return x + b(a(x)) if kind == "pair" else a(a(x))


def by_hand(plan, path, framework, weights, x, loss):
    """`{key: {layer: [array, ...]}}`, from Python loops with a zero added to each output."""

    def run(plan, path, layer, seen, x):
        kind, below = plan[0], children(plan, path, framework)
        modules = [functools.partial(run, *each, layer, seen) for each in below]
        if kind == "scan":
            for index in range(LAYERS):
                x = run(*below[0], (*layer, index), seen, x)
        elif kind in ("time", "remat", "jit", "vmap"):
            for _ in range(STEPS if kind == "time" else 1):
                x = modules[0](x)
        else:
            x = forward(kind, x, weights[path][layer] if kind == "dense" else None, *modules)
        return seen(path, layer, x)

    def loss_with(zeros):
        added = iter(zeros)
        return loss(run(plan, path, (), lambda path, layer, x: x + next(added), x))

    calls = []
    run(plan, path, (), lambda *call: calls.append(call) or call[-1], x)
    grads = jax.grad(loss_with)([jnp.zeros_like(x)] * len(calls))
    found = collections.defaultdict(lambda: collections.defaultdict(list))
    for (path, layer, value), grad in zip(calls, grads, strict=True):
        found[join("model", path, "output")][layer].append(np.float64(value))
        found[join("model", path, "output_grad")][layer].append(np.float64(grad))
    return found


class Linen(nn.Module):
    plan: tuple

    @nn.compact
    def __call__(self, x):
        kind, *below = self.plan
        if kind in ("scan", "time"):
            options = {"variable_axes": {"params": 0}, "length": LAYERS}
            if kind == "time":
                options = {"variable_broadcast": "params", "length": STEPS}
            loop = nn.scan(lambda module, x: (module(x), None), **options)
            return loop(Linen(below[0], name="a"), x)[0]
        vmap = functools.partial(nn.vmap, variable_axes={"params": None}, split_rngs={})
        if transform := {"remat": nn.remat, "jit": nn.jit, "vmap": vmap}.get(kind):
            return transform(Linen)(below[0], name="a")(x)
        w = self.get_variable("params", "w") if kind == "dense" else None
        return forward(kind, x, w, *(Linen(p, name=n) for p, n in zip(below, "ab", strict=False)))


class Haiku(hk.Module):
    def __init__(self, plan, name):
        super().__init__(name)
        self.plan = plan

    def __call__(self, x):
        kind, *below = self.plan
        if kind == "scan":
            return hk.layer_stack(LAYERS, name="stack")(lambda x: Haiku(below[0], "a")(x))(x)
        modules = [Haiku(plan, name) for plan, name in zip(below, "ab", strict=False)]
        if kind == "time":
            return hk.scan(lambda x, _: (modules[0](x), None), x, None, STEPS)[0]
        vmap = functools.partial(hk.vmap, split_rng=False)
        if transform := {"remat": hk.remat, "jit": jax.jit, "vmap": vmap}.get(kind):
            return transform(lambda x: modules[0](x))(x)
        w = hk.get_parameter("w", (WIDTH, WIDTH), init=jnp.zeros) if kind == "dense" else None
        return forward(kind, x, w, *modules)


def called(module, x):
    return module(x)


@functools.cache
def nnx_class():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind JAX

    class Nnx(nnx.Module):
        def __init__(self, kind, w, a=None, b=None):
            self.kind, self.a, self.b = kind, a, b
            self.w = None if w is None else nnx.Param(w)

        def __call__(self, x):
            if self.kind == "scan":
                return nnx.scan(called, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.a, x)
            if self.kind == "time":  # with the parameters in the carry, as `nnx.RNN` has them
                axes = nnx.StateAxes({...: nnx.Carry}), nnx.Carry
                return nnx.scan(called, in_axes=axes, out_axes=nnx.Carry, length=STEPS)(self.a, x)
            vmap = functools.partial(nnx.vmap, in_axes=(None, 0))
            if transform := {"remat": nnx.remat, "jit": nnx.jit, "vmap": vmap}.get(self.kind):
                return transform(called)(self.a, x)
            return forward(self.kind, x, None if self.w is None else self.w[...], self.a, self.b)

    return Nnx


class Equinox(eqx.Module):
    kind: str = eqx.field(static=True)
    w: jax.Array | None
    a: eqx.Module | None = None
    b: eqx.Module | None = None

    def __call__(self, x):
        if self.kind == "scan":
            return jax.lax.scan(lambda x, layer: (layer(x), None), x, self.a)[0]
        if self.kind == "time":
            return jax.lax.fori_loop(0, STEPS, lambda _, x: self.a(x), x)
        transforms = {"remat": eqx.filter_checkpoint, "jit": eqx.filter_jit, "vmap": jax.vmap}
        if self.kind in transforms:
            return transforms[self.kind](self.a)(x)
        return forward(self.kind, x, self.w, self.a, self.b)


def built(framework, plan, weights):
    """The function of the input that a user would give to `instrument`."""

    def objects(cls, plan, path):
        below = (objects(cls, *each) for each in children(plan, path, framework))
        return cls(plan[0], weights.get(path), *below)

    if framework == "linen":
        params = nest({join(path, "w"): w for path, w in weights.items()})
        return functools.partial(Linen(plan).apply, {"params": params})
    if framework == "haiku":
        apply = hk.transform(lambda x: Haiku(plan, "net")(x)).apply
        return functools.partial(apply, {path: {"w": w} for path, w in weights.items()}, None)
    return objects(nnx_class() if framework == "nnx" else Equinox, plan, "")
