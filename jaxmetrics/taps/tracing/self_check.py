"""Checks that this JAX counts taps right, if it is a version that the tests have not run on.

The guards rely on how JAX implements its transformations, which any release may change. So the
first `collect` traces a few nestings, compiles nothing, and reads from each jaxpr how often its tap
would count.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmetrics.taps.calls import tap, tap_grad
from jaxmetrics.taps.scopes import scope
from jaxmetrics.taps.tracing import guards, jaxprs, search

TESTED_VERSIONS = ("0.10.2", "0.12.2")


def require() -> None:
    """Registers the guards, and raises if this JAX would go around them."""
    guards.register()
    if type(jax.custom_vjp(abs)) is not jax.custom_vjp:
        raise RuntimeError(
            f"collect cannot count taps with jax_custom_vjp3 on in JAX {jax.__version__}. Turn "
            "that flag off, or upgrade JAX."
        )
    if jax.__version__ not in TESTED_VERSIONS:
        check()


@functools.cache
def check() -> None:
    for name, (function, expected) in _nestings().items():
        try:
            with jax.disable_jit(False):
                found = _counts(function)
            if found != [expected]:
                raise ValueError(f"Expected the taps {[expected]}, but found {found}.")
        except Exception as error:
            raise RuntimeError(
                f"collect would miscount a tap under {name} in JAX {jax.__version__}. Upgrade "
                f"jaxmetrics, or install JAX {TESTED_VERSIONS[-1]}, on which it was tested."
            ) from error


def _counts(function: Callable[[], Any]) -> list[tuple[str, int, bool]]:
    """Each tap's key, how often the scans around it run it, and whether a mask picks its lanes."""
    return [
        (
            site.tap.key,
            math.prod(each.params.get("length", 1) for each in site.around),
            any(map(_has_lanes, site.equation.invars[: site.equation.params["guards"]])),
        )
        for site in search.logging_sites(jaxprs.trace(function)[0])
    ]


def _has_lanes(guard: Any) -> bool:
    return guard.aval.ndim > 0


def _nestings() -> dict[str, tuple[Callable[[], Any], tuple[str, int, bool]]]:
    def tapped(x: Any) -> Any:
        return lax.sin(tap("x", x))

    def scanned(x: Any) -> Any:
        return lax.scan(lambda y, _: (lax.mul(y, tapped(x)), None), x, length=3)[0]

    def looped(x: Any) -> Any:
        return lax.while_loop(lambda y: y > 0.5, tapped, x)

    def stopped(x: Any) -> Any:
        return lax.mul(x, lax.stop_gradient(looped(x)))

    def scoped(x: Any) -> Any:
        with scope("a"):
            return jax.jit(lambda x: tap_grad("x", x))(x)

    forward, reverse = jax.custom_jvp(tapped), jax.custom_vjp(tapped)
    forward.defjvp(lambda primals, tangents: (tapped(tapped(*primals)), *tangents))
    reverse.defvjp(lambda x: (tapped(x), x), lambda x, back: (lax.mul(back, tapped(x)),))

    def grad(function: Callable) -> Callable[[], Any]:
        return lambda: jax.grad(function)(jnp.float32(1))

    def vmap(function: Callable) -> Callable[[], Any]:
        return lambda: jax.vmap(function)(lax.iota(jnp.float32, 2))

    def branched(x: Any) -> Any:
        return lax.cond(x > 0.5, tapped, lax.sin, x)

    once = "x", 1, False
    return {
        "grad of scan": (grad(scanned), ("x", 3, False)),
        "grad of remat": (grad(jax.checkpoint(tapped)), once),
        "grad of remat of while_loop": (grad(jax.checkpoint(stopped)), once),
        "grad of custom_jvp": (grad(forward), once),
        "grad of custom_vjp": (grad(reverse), once),
        "grad of scope": (grad(scoped), ("a/x", 1, False)),
        "vmap of cond": (vmap(branched), ("x", 1, True)),
        "vmap of while_loop": (vmap(looped), ("x", 1, True)),
    }
