"""Random nestings of JAX's transformations, each with a plain Python twin that counts its taps.

A program maps `(x, w)` to `(x, rest)`. `x` is a whole number that steers branches and loops, and
`w` is one that loops leave unchanged. `rest` gathers the derivatives that were taken inside, and
the random draws. Every layer makes new functions when it is traced, so that JAX's caches are empty.
"""

import collections
import dataclasses
import functools
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm

BASE = 100  # added to each tapped value, so that a sum shows how many there were
BROKEN = 3  # the `x` at which a program taps NaN
NUDGE = Fraction(1, 10**80)  # what the twin adds wherever a gradient is tapped
WATCHED = jm.watch(optax.identity(), over=jm.Sum())


@dataclasses.dataclass
class World:
    """What a traced program does besides computing. `draw` gives a random key.

    `costly` adds `watch` and `Top`, which take long to compile. `has_constant` taps one.
    """

    costly: bool = False
    has_constant: bool = True
    draw: object = None
    traces: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    callbacks: list = dataclasses.field(default_factory=list)


class Tally(NamedTuple):
    """Where the twin is, and the list to which it adds `(key, loop, value)` for each tap."""

    taps: list
    prefix: str = ""
    loop: tuple = ()

    def add(self, key, value):
        self.taps.append((self.prefix + key, self.loop, value))

    def at(self, index):
        return self._replace(loop=(*self.loop, index))


class Program(NamedTuple):
    traced: object  # (x, w) -> (x, rest)
    plain: object  # (x, w, tally) -> x
    world: World = None


def taps(world, by_iteration):
    def traced(x, w):
        world.traces["taps"] += 1
        values = {"x": x + BASE, "w": w + BASE, "skipped": BASE}
        jm.tap("a", values | ({"constant": BASE} if world.has_constant else {}), jm.Sum())
        jm.tap("in_order", x + BASE, jm.Window(2**12, reduce="sum"))
        jm.tap("broken", jnp.where(x == BROKEN, jnp.nan, 0), jm.Sum())
        if by_iteration:
            jm.tap("by", x + BASE, jm.Sum(), by_iteration=True)
            x = jm.tap_grad("grad/by", x, jm.Sum(), by_iteration=True)
        if world.costly:
            WATCHED.update(x + BASE, WATCHED.init(x))
            jm.tap("top", {"x": x, "w": w.astype(int)}, jm.Top("x", 2, keep="w"))
        jax.debug.callback(lambda x: world.callbacks.append(float(x)), x)
        noise = jax.random.key_data(world.draw())[0] % 64 if world.draw else 0
        x = jm.tap_grad("grad/sum", jm.tap_grad("grad/mean", x, jm.Mean()), jm.Sum())
        return (3 * x + w + 1) % 7, 0 * x + noise

    def plain(x, w, tally):
        for name, value in {"a/x": x, "a/w": w, "in_order": x}.items():
            tally.add(name, int(value))
        if world.has_constant:
            tally.add("a/constant", 0)
        tally.add("broken", int(x))
        if by_iteration:
            tally.add("by", int(x))
        if world.costly:
            tally.add("optimizer/grad_norm/total", int(x))
            tally.add("top", (int(x), int(w)))
        return (3 * (x + NUDGE) + w + 1) % 7

    return Program(traced, plain, world)


def other(x, w):
    return (jm.tap("b", x + BASE, jm.Sum()) + w) % 7, 0 * x


def plain_other(x, w, tally):
    tally.add("b", int(x))
    return (x + BASE + w) % 7


def anew(function):
    return lambda *args: function(*args)


def chained(inner, x, w, rest):
    x, more = inner.traced(x, w)
    return x, rest + more


def repeated(inner, indices):
    def plain(x, w, tally):
        for index in indices(int(x)):
            x = inner.plain(x, w, tally.at(index))
        return x

    return plain


def spread(inner, lanes):
    return lambda x, w, tally: sum(inner.plain(x + lane, w, tally) for lane in range(lanes)) % 7


def gathered(xs, rests):
    return xs.sum() % 7, rests.sum()


def then(inner):
    def traced(x, w):
        x, rest = inner.traced(x, w)
        return other(x, x)[0], rest

    def plain(x, w, tally):
        x = inner.plain(x, w, tally)
        return plain_other(x, x, tally)

    return traced, plain


def scope(inner):
    def traced(x, w):
        with jm.scope("s"):
            return inner.traced(x, w)

    return traced, lambda x, w, tally: inner.plain(x, w, tally._replace(prefix=f"{tally.prefix}s/"))


def jit(inner):
    return lambda x, w: jax.jit(anew(inner.traced))(x, w), inner.plain


def remat(inner, policy=None):
    return lambda x, w: jax.checkpoint(anew(inner.traced), policy=policy)(x, w), inner.plain


def remat_saving(inner):
    return remat(inner, jax.checkpoint_policies.everything_saveable)


def scan(inner, reverse=False):
    def traced(x, w):
        def step(carry, _):
            return chained(inner, carry[0], w, carry[1]), None

        return lax.scan(step, (x, 0 * x), length=3, reverse=reverse)[0]

    return traced, repeated(inner, lambda x: range(3)[:: -1 if reverse else 1])


def reverse_scan(inner):
    return scan(inner, reverse=True)


def while_loop(inner):
    def traced(x, w):
        def going(carry):
            jm.tap("tested", carry[0] + BASE, jm.Sum())
            return carry[0] > 0

        def step(carry):
            return carry[0] - 1, *chained(inner, carry[1], w, carry[2])

        start, w = lax.stop_gradient((x, w))  # so that a grad can be around the loop
        _, y, rest = lax.while_loop(going, step, (start % 3, start, 0 * start))
        return y + x - start, rest

    def plain(x, w, tally):
        for left in range(int(x) % 3 + 1):
            tally.add("tested", left)
        return repeated(inner, lambda x: range(x % 3))(x, w, tally)

    return traced, plain


def loop_on_a_ref(inner):
    """Its result would be wrong if the loop ran twice."""

    def traced(x, w):
        ref = jax.new_ref(lax.stop_gradient(x))

        def step(carry):
            ref[...] += 1
            return carry[0] + 1, *chained(inner, carry[1], w, carry[2])

        _, y, rest = lax.while_loop(lambda carry: carry[0] < 2, step, (0, x, 0 * x))
        return (y + ref[...]) % 7, rest

    loop = repeated(inner, lambda x: range(2))
    return traced, lambda x, w, tally: (loop(x, w, tally) + x + 2) % 7


def cond(inner):
    def traced(x, w):
        return lax.cond(x % 2 == 0, anew(inner.traced), lambda x, w: (x + 1, 0 * x), x, w)

    return traced, lambda x, w, tally: x + 1 if int(x) % 2 else inner.plain(x, w, tally)


def switch(inner):
    def traced(x, w):
        branches = [anew(inner.traced), anew(other), lambda x, w: (x, 0 * x)]
        return lax.switch((w % 3).astype(int), branches, x, w)

    def plain(x, w, tally):
        return x if int(w) % 3 == 2 else (inner.plain, plain_other)[int(w) % 3](x, w, tally)

    return traced, plain


def vmap(inner):
    def traced(x, w):
        return gathered(*jax.vmap(inner.traced, (0, None))(x + jnp.arange(3), w))

    return traced, spread(inner, 3)


def vmap_of_nothing(inner):
    def traced(x, w):
        return gathered(*jax.vmap(lambda: inner.traced(x, w), axis_size=2)())

    return traced, lambda x, w, tally: (inner.plain(x, w, tally) + inner.plain(x, w, tally)) % 7


def map_in_batches(inner):
    def traced(x, w):
        return gathered(*lax.map(lambda x: inner.traced(x, w), x + jnp.arange(5), batch_size=2))

    def plain(x, w, tally):
        places = [tally.at(0), tally.at(0), tally.at(1), tally.at(1), tally]
        return sum(inner.plain(x + lane, w, place) for lane, place in enumerate(places)) % 7

    return traced, plain


def grad(inner):
    def traced(x, w):
        (y, rest), slopes = jax.value_and_grad(inner.traced, (0, 1), has_aux=True)(x, w)
        return y, rest + sum(slopes)

    return traced, inner.plain


def vjp(inner):
    """Its pullback is called outside the scope in which it was made."""

    def traced(x, w):
        with jm.scope("s"):
            y, pullback, rest = jax.vjp(inner.traced, x, w, has_aux=True)
        return y, rest + sum(pullback(0 * y + 1))

    return traced, scope(inner)[1]


def jvp(inner):
    def traced(x, w):
        (y, rest), (change, _) = jax.jvp(lambda x: inner.traced(x, w), (x,), (0 * x + 1,))
        return y, rest + change

    return traced, inner.plain


def linearize(inner):
    def traced(x, w):
        (y, rest), slope = jax.linearize(lambda x: inner.traced(x, w), x)
        return y, rest + slope(0 * x + 1)[0]

    return traced, inner.plain


def with_rules(inner, *rules):
    """A custom derivative whose rules count their traces, and get the function first."""
    function = (jax.custom_jvp if len(rules) == 1 else jax.custom_vjp)(anew(inner.traced))

    def counted(number):
        def rule(*args):
            inner.world.traces[f"rule {number}"] += 1
            return rules[number](function, *args)

        return rule

    (function.defjvp if len(rules) == 1 else function.defvjp)(*map(counted, range(len(rules))))
    return function, inner.plain


def custom_jvp(inner):
    return with_rules(inner, lambda f, at, changes: (f(*at), (2 * sum(changes), changes[0])))


def custom_jvp_elsewhere(inner):
    def rule(f, at, changes):
        slope = f(at[0] + 1, at[1])[0]
        return inner.traced(*at), (slope * changes[0], changes[1])

    return with_rules(inner, rule)


def custom_jvp_running_twice(inner):
    def rule(f, at, changes):
        return inner.traced(*at), jax.jvp(anew(inner.traced), at, changes)[1]

    return with_rules(inner, rule)


def custom_vjp(inner):
    return with_rules(
        inner, lambda f, x, w: (f(x, w), x), lambda f, x, back: (x * back[0], 5 * back[0])
    )


def custom_vjp_recomputing(inner):
    def backward(f, inputs, back):
        return jax.vjp(inner.traced, *inputs)[1](back)

    return with_rules(inner, lambda f, *inputs: (inner.traced(*inputs), inputs), backward)


def on_2_by_2(function, cut, checked):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    return jax.shard_map(function, mesh=mesh, in_specs=P(cut), out_specs=P(cut), check_vma=checked)


def on_mesh(inner, cut, checked=True):
    devices = 2 ** len(cut)

    def on_device(x, w):
        return tuple(result[None] for result in inner.traced(x[0], w[0]))

    def traced(x, w):
        mapped = on_2_by_2(anew(on_device), cut, checked)
        return gathered(*mapped(x + jnp.arange(devices), w + jnp.zeros(devices)))

    return traced, spread(inner, devices)


def mesh_of_sums(inner, checked=True):
    """As in tensor parallelism: all devices differ, but the program gets sums along one axis.

    Its twin is the same program as under plain `jit`, with a lane for each sum.
    """

    def on_device(x, w):
        x, w = lax.psum((x[0], w[0]), "b")
        results = inner.traced(x, w)
        jm.tap("b", lax.psum(results[0], "a") + BASE, jm.Sum())
        return tuple(result[None] for result in results)

    def traced(x, w):
        mapped = on_2_by_2(anew(on_device), ("a", "b"), checked)
        halves = jnp.array([0.0, 1, 0, 1])
        xs, rests = mapped(x * halves + jnp.array([0, 0, 1, 0]), w * halves)
        return gathered(xs[::2], rests[::2])

    def plain(x, w, tally):
        total = sum(inner.plain(x + lane, w, tally) for lane in range(2))
        tally.add("b", int(total))
        return total % 7

    return traced, plain


def unchecked_mesh_of_sums(inner):
    return mesh_of_sums(inner, checked=False)


def mesh_of_copies(inner):
    return on_mesh(inner, ("b",))


def mesh(inner):
    return on_mesh(inner, ("a", "b"))


def unchecked_mesh(inner):
    return on_mesh(inner, ("a", "b"), checked=False)


ON_TWO_AXES = {
    mesh,
    unchecked_mesh,
    mesh_of_sums,
    unchecked_mesh_of_sums,
}  # which refuse a constant
MESHES = {mesh_of_copies, *ON_TWO_AXES}
SIDE_BY_SIDE = {vmap, vmap_of_nothing, map_in_batches, *MESHES}
SCANS = {scan, reverse_scan}
LOOPS = {*SCANS, while_loop, loop_on_a_ref, map_in_batches}
CUSTOM = {custom_jvp, custom_jvp_elsewhere, custom_jvp_running_twice}
CUSTOM |= {custom_vjp, custom_vjp_recomputing}
# Under one `grad`, these leave the true gradient, with one value for each run of the twin.
FAITHFUL = {then, scope, jit, remat, remat_saving, cond, switch, vmap, map_in_batches, *SCANS}
FAITHFUL |= {mesh, mesh_of_copies, mesh_of_sums}
LAYERS = sorted(
    {*SIDE_BY_SIDE, *LOOPS, *CUSTOM, *FAITHFUL, grad, vjp, jvp, linearize}, key=lambda x: x.__name__
)


def has_higher_custom_derivative(layers):
    """Whether a function with a custom derivative is under several, and so is traced more often."""
    last = max((at for at, layer in enumerate(layers) if layer in CUSTOM), default=0)
    differentiating = {grad, vjp, jvp, linearize, custom_jvp_running_twice, custom_vjp_recomputing}
    return sum(layer in differentiating for layer in layers[:last]) > 1


def named(text):
    return [globals()[name] for name in text.split()]


def nested(layers, world):
    """The program of these layers, from the outermost to the innermost."""
    loops = [layer for layer in layers if layer in LOOPS]
    world.has_constant = ON_TWO_AXES.isdisjoint(layers)
    innermost = taps(world, by_iteration=bool(loops) and loops[-1] in SCANS)
    return functools.reduce(lambda x, layer: Program(*layer(x), world), layers[::-1], innermost)


def at_random(random, depth):
    """Layers, of which those that move, copy or widen a body come more often."""
    layers = []
    while len(layers) < depth:
        layer = random.choice([*LAYERS, grad, grad, grad, grad, vmap, scan, scope])
        if not (layer in MESHES and MESHES & set(layers)):
            layers.append(layer)
    return layers


class Expected(NamedTuple):
    """What the twin found. `gradient` is the sum of all the tapped ones."""

    result: int
    sums: dict
    top: list
    broken: list
    runs: int
    gradient: float

    @classmethod
    def of(cls, program, x, w):
        result = program.plain(x, w, Tally(taps := []))
        sums, rows, broken = collections.defaultdict(int), [], []
        for key, loop, value in taps:
            if key.endswith("top"):
                rows.append(value)
            elif key.endswith("by"):
                sums[key] += (value + BASE) * np.eye(3)[loop[-1]]
            elif not key.endswith("broken"):
                sums[key] += value + BASE
            elif value == BROKEN:
                broken.append({"key": key, "call": 0, "loop": list(loop)})
        runs = sum(key.endswith("broken") for key, *_ in taps)
        top = sorted(rows, key=lambda row: (-row[0], row[1]))[:2]
        return cls(int(result), dict(sums), top, broken, runs, float(result % 1 / NUDGE))
