"""Random nestings of JAX's transformations, each with a plain Python twin that counts its taps.

A program maps `(x, w)` to `(x, slope)`. `x` is a whole number that steers branches and loops, `w`
is one that loops leave unchanged, and `slope` gathers the derivatives that were taken inside.
"""

import collections
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten

BASE = 100  # added to each tapped value, so that a sum shows how many there were


class Program(NamedTuple):
    text: str
    traced: object  # (x, w) -> (x, slope)
    plain: object  # (x, w, seen) -> x, appending to seen[key]


def taps(key):
    def traced(x, w):
        jm.tap(f"{key}/x", x + BASE, jm.Sum())
        jm.tap(f"{key}/w", w + BASE, jm.Sum())
        jm.tap(f"{key}/constant", BASE, jm.Sum())
        return (3 * x + w + 1) % 7, 0 * x

    def plain(x, w, seen):
        for name, value in {"x": x, "w": w, "constant": 0}.items():
            seen[f"{key}/{name}"].append(value)
        return (3 * x + w + 1) % 7

    return Program(key, traced, plain)


def chained(inner, x, w, slope):
    x, more = inner.traced(x, w)
    return x, slope + more


def repeated(inner, times):
    def plain(x, w, seen):
        for _ in range(times(x)):
            x = inner.plain(x, w, seen)
        return x

    return plain


def spread(inner, lanes):
    return lambda x, w, seen: sum(inner.plain(x + lane, w, seen) for lane in range(lanes)) % 7


def gathered(xs, slopes):
    return xs.sum() % 7, slopes.sum()


def then(first, second):
    def traced(x, w):
        x, slope = first.traced(x, w)
        return chained(second, x, x, slope)

    def plain(x, w, seen):
        x = first.plain(x, w, seen)
        return second.plain(x, x, seen)

    return traced, plain


def jit(inner):
    return jax.jit(inner.traced), inner.plain


def remat(inner):
    return jax.checkpoint(inner.traced), inner.plain


def remat_saving(inner):
    policy = jax.checkpoint_policies.everything_saveable
    return jax.checkpoint(inner.traced, policy=policy), inner.plain


def scan(inner):
    def traced(x, w):
        return lax.scan(lambda c, _: (chained(inner, c[0], w, c[1]), None), (x, 0 * x), length=3)[0]

    return traced, repeated(inner, lambda x: 3)


def fori_loop(inner):
    def traced(x, w):
        return lax.fori_loop(0, 2, lambda _, c: chained(inner, c[0], w, c[1]), (x, 0 * x))

    return traced, repeated(inner, lambda x: 2)


def while_loop(inner):
    def going(carry):
        jm.tap("tested", carry[0] + BASE, jm.Sum())
        return carry[0] > 0

    def traced(x, w):
        def step(carry):
            return carry[0] - 1, *chained(inner, carry[1], w, carry[2])

        _, y, slope = lax.stop_gradient(lax.while_loop(going, step, (x % 3, x, 0 * x)))
        return y + x - lax.stop_gradient(x), slope

    def plain(x, w, seen):
        seen["tested"] += range(x % 3 + 1)
        return repeated(inner, lambda x: x % 3)(x, w, seen)

    return traced, plain


def cond(inner):
    def traced(x, w):
        return lax.cond(x % 2 == 0, inner.traced, lambda x, w: (x + 1, 0 * x), x, w)

    return traced, lambda x, w, seen: x + 1 if x % 2 else inner.plain(x, w, seen)


def switch(first, second):
    def traced(x, w):
        branches = [first.traced, second.traced, lambda x, w: (x, 0 * x)]
        return lax.switch((w % 3).astype(int), branches, x, w)

    def plain(x, w, seen):
        return x if w % 3 == 2 else (first, second)[w % 3].plain(x, w, seen)

    return traced, plain


def vmap(inner):
    def traced(x, w):
        return gathered(*jax.vmap(inner.traced, (0, None))(x + jnp.arange(3), w))

    return traced, spread(inner, 3)


def vmap_of_nothing(inner):
    def traced(x, w):
        return gathered(*jax.vmap(lambda: inner.traced(x, w), axis_size=2)())

    return traced, lambda x, w, seen: (inner.plain(x, w, seen) + inner.plain(x, w, seen)) % 7


def map_in_batches(inner):
    def traced(x, w):
        return gathered(*lax.map(lambda x: inner.traced(x, w), x + jnp.arange(5), batch_size=2))

    return traced, spread(inner, 5)


def grad(inner):
    def traced(x, w):
        (y, slope), slopes = jax.value_and_grad(inner.traced, (0, 1), has_aux=True)(x, w)
        return y, slope + sum(slopes)

    return traced, inner.plain


def jvp(inner):
    def traced(x, w):
        (y, slope), (change, _) = jax.jvp(lambda x: inner.traced(x, w), (x,), (0 * x + 1,))
        return y, slope + change

    return traced, inner.plain


def custom_jvp(inner):
    function = jax.custom_jvp(inner.traced)
    function.defjvp(lambda primals, changes: (function(*primals), (2 * sum(changes), changes[0])))
    return function, inner.plain


def custom_vjp(inner):
    function = jax.custom_vjp(inner.traced)
    function.defvjp(lambda x, w: (function(x, w), x), lambda x, back: (x * back[0], 5 * back[0]))
    return function, inner.plain


def custom_jvp_running_twice(inner):
    def rule(primals, changes):
        return inner.traced(*primals), jax.jvp(lambda *x: inner.traced(*x), primals, changes)[1]

    function = jax.custom_jvp(inner.traced)
    function.defjvp(rule)
    return function, inner.plain


def custom_vjp_recomputing(inner):
    def backward(inputs, back):
        return jax.vjp(inner.traced, *inputs)[1](back)

    function = jax.custom_vjp(inner.traced)
    function.defvjp(lambda *inputs: (inner.traced(*inputs), inputs), backward)
    return function, inner.plain


def shard_map(inner, checked=True):
    def traced(x, w):
        mesh = jax.make_mesh((2,), ("devices",), axis_types=(jax.sharding.AxisType.Auto,))
        specs = {"in_specs": P("devices"), "out_specs": P("devices"), "check_vma": checked}

        @jax.shard_map(mesh=mesh, **specs)
        def on_device(x, w):
            return tuple(result[None] for result in inner.traced(x[0], w[0]))

        return gathered(*on_device(x + jnp.arange(2), w + jnp.zeros(2)))

    return traced, spread(inner, 2)


def unchecked_shard_map(inner):
    return shard_map(inner, checked=False)


ON_DEVICES = [shard_map, unchecked_shard_map]
OF_TWO = [then, switch]
FORWARD_MODE = [jvp, custom_jvp_running_twice]
ONLY_REVERSE = [custom_vjp, custom_vjp_recomputing]
LAYERS = [jit, remat, remat_saving, scan, fori_loop, while_loop, cond, vmap, vmap_of_nothing]
LAYERS += [map_in_batches, grad, jvp, custom_jvp, *ONLY_REVERSE, *OF_TWO, *ON_DEVICES]
LAYERS += [custom_jvp_running_twice]


def wrapped(layer, inner):
    parts = [inner, taps("b")] if layer in OF_TWO else [inner]
    return Program(f"{layer.__name__}({inner.text})", *layer(*parts))


def nested(*layers):
    """The program of these layers, from the outermost to the innermost."""
    return functools.reduce(lambda inner, layer: wrapped(layer, inner), layers[::-1], taps("a"))


def at_random(seed, depth):
    """Layers that JAX itself can nest. Those that move, copy or widen a body come more often."""
    random, layers = np.random.default_rng(seed), []
    while len(layers) < depth:
        layer = random.choice([*LAYERS, grad, grad, vmap, scan])
        twice_on_devices = layer in ON_DEVICES and set(ON_DEVICES) & set(layers)
        no_derivative = layer in ONLY_REVERSE and set(FORWARD_MODE) & set(layers)
        if not (twice_on_devices or no_derivative):
            layers.append(layer)
    return nested(*layers)


def expected(program, x, w):
    """The plain program's result, and the sum of each key that it tapped."""
    seen = collections.defaultdict(list)
    result = program.plain(x, w, seen)
    return result, {key: sum(values) + BASE * len(values) for key, values in seen.items()}


def counted(metrics):
    return {key: total for key, total in flatten(jm.summarize(metrics)).items() if total}
