"""Checks that taps count right, if a library has a version that the tests have not run on.

The guards rely on how JAX, flax and equinox work inside, which any release may change. So the first
`collect` traces a few nestings, compiles nothing, and reads from each jaxpr how its tap counts.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmetrics.taps.calls import tap, tap_grad
from jaxmetrics.taps.meshes import Placement, Spread
from jaxmetrics.taps.scopes import scope
from jaxmetrics.taps.tracing import jaxprs, placements, search

TESTED_VERSIONS = {
    "jax": ("0.10.2", "0.12.2"),
    "flax": ("0.12.8", "0.12.12"),
    "equinox": ("0.13.8",),
}


class _Counted(NamedTuple):
    """How a tap counts."""

    key: str = "x"
    repeats: int = 1  # by the scans around it
    has_lanes: bool = False  # whether a mask picks the lanes that ran
    idles: bool = False
    devices: tuple[str, ...] = ()  # the mesh axes along which its value differs


_Nestings = dict[str, tuple[Callable[[], object], _Counted]]


def require() -> None:
    """Raises if JAX, or a library that the program has imported, would go around the guards."""
    if type(jax.custom_vjp(abs)) is not jax.custom_vjp:
        raise RuntimeError(
            f"collect cannot count taps with jax_custom_vjp3 on in JAX {jax.__version__}. Turn "
            "that flag off, or upgrade JAX."
        )
    for module in _NESTINGS:
        if module in sys.modules and _untested(module):
            check(module)


@functools.cache
def check(module: str) -> None:
    for name, (function, expected) in _NESTINGS[module]().items():
        try:
            with (
                jax.disable_jit(False),
                jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
            ):
                sites = search.logging_sites(placements.placed(jaxprs.trace(function)[0]))
            found = list(map(_counted, sites))
            if found != [expected]:
                raise ValueError(f"Expected the taps {[expected]}, but found {found}.")
        except Exception as error:
            untested = _untested(module)
            installed = " and ".join(f"{x} {sys.modules[x].__version__}" for x in untested)
            tested = " ".join(f"{x}=={TESTED_VERSIONS[x][-1]}" for x in untested)
            raise RuntimeError(
                f"collect would miscount a tap under {name} with {installed}. Upgrade jaxmetrics, "
                f"or install {tested}, on which it was tested."
            ) from error


def _untested(module: str) -> list[str]:
    libraries = dict.fromkeys(["jax", module.partition(".")[0]])
    return [x for x in libraries if sys.modules[x].__version__ not in TESTED_VERSIONS[x]]


def _counted(site: search.Site) -> _Counted:
    params = site.equation.params
    return _Counted(
        site.tap.key,
        math.prod(each.params.get("length", 1) for each in site.around),
        any(jaxprs.shape_of(guard) for guard in site.equation.invars[: params["guards"]]),
        params["idles"],
        tuple(sorted(map(str, Spread.of(params.get("placement", Placement()).values).axes))),
    )


def _tapped(x: jax.Array) -> jax.Array:
    return lax.sin(tap("x", x))


def _grad(function: Callable) -> Callable[[], object]:
    return lambda: jax.grad(function)(jnp.float32(1))


def _vmap(function: Callable) -> Callable[[], object]:
    return lambda: jax.vmap(function)(lax.iota(jnp.float32, 2))


def _of_jax() -> _Nestings:
    def scanned(x: jax.Array) -> jax.Array:
        return lax.scan(lambda y, _: (lax.mul(y, _tapped(x)), None), x, length=3)[0]

    def looped(x: jax.Array) -> jax.Array:
        return lax.while_loop(lambda y: y > 0.5, _tapped, x)

    def stopped(x: jax.Array) -> jax.Array:
        return lax.mul(x, lax.stop_gradient(looped(x)))

    def branched(x: jax.Array) -> jax.Array:
        return lax.cond(x > 0.5, _tapped, lax.sin, x)

    def pulled_back() -> object:
        with scope("a"):
            y, pullback = jax.vjp(jax.jit(lambda x: tap_grad("x", x)), jnp.float32(1))
        return pullback(y)

    def on_mesh(x: jax.Array) -> jax.Array:
        def on_device(row: jax.Array) -> jax.Array:
            return lax.psum(_tapped(lax.all_gather(row, "b")).sum(), ("a", "b"))

        mesh = jax.sharding.AbstractMesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
        mapped = jax.shard_map(on_device, mesh=mesh, in_specs=jax.P(("a", "b")), out_specs=jax.P())
        return mapped(lax.broadcast(x, (4,)))

    forward, reverse = jax.custom_jvp(_tapped), jax.custom_vjp(_tapped)
    forward.defjvp(lambda primals, tangents: (_tapped(_tapped(*primals)), tangents[0]))
    reverse.defvjp(lambda x: (_tapped(x), x), lambda x, back: (lax.mul(back, _tapped(x)),))
    return {
        "grad of scan": (_grad(scanned), _Counted(repeats=3)),
        "grad of remat": (_grad(jax.checkpoint(_tapped)), _Counted()),
        "grad of remat of while_loop": (_grad(jax.checkpoint(stopped)), _Counted()),
        "grad of custom_jvp": (_grad(forward), _Counted()),
        "grad of custom_vjp": (_grad(reverse), _Counted()),
        "grad of shard_map": (_grad(on_mesh), _Counted(devices=("a",))),
        "vjp in a scope": (pulled_back, _Counted("a/x")),
        "vmap of cond": (_vmap(branched), _Counted(has_lanes=True)),
        "vmap of while_loop": (_vmap(looped), _Counted(has_lanes=True)),
    }


def _of_linen() -> _Nestings:
    from flax import linen

    class Layer(linen.Module):
        def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
            tap("x", 1)
            return x, None

    def scanned() -> object:
        return linen.scan(Layer, variable_broadcast="params", length=3)().apply({}, jnp.float32(1))

    return {"linen's scan": (scanned, _Counted(repeats=3))}


def _of_equinox() -> _Nestings:
    from equinox.internal import while_loop

    def looped(kind: str, x: jax.Array) -> jax.Array:
        return while_loop(lambda y: y > 0.5, _tapped, x, max_steps=2, kind=kind, base=2)  # type: ignore[arg-type]

    masked = _Counted(has_lanes=True, idles=True)
    return {
        f"equinox's {kind} while_loop": (
            _vmap(functools.partial(looped, kind)),
            masked._replace(repeats=n),
        )
        for kind, n in (("bounded", 2), ("checkpointed", 1))
    }


_NESTINGS = {"jax": _of_jax, "flax.linen": _of_linen, "equinox": _of_equinox}
