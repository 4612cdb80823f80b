"""On a JAX whose transformations may have changed, taps are right or refused."""

import subprocess
import sys

import equinox  # noqa: F401  # it is checked only if it is imported, and so is linen
import flax.linen  # noqa: F401
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax._src import config

import jaxmetrics as jm
from jaxmetrics.taps.tracing import internals, jaxprs, search, self_check
from tests.taps.results import collected, results

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FLAGS = [name for name in jaxprs.UPGRADE_FLAGS if hasattr(config, name)]


def tapped(x):
    return jnp.sin(jm.tap("x", x, jm.Sum()))


@pytest.fixture
def untested_jax(monkeypatch):
    monkeypatch.setitem(self_check.TESTED_VERSIONS, "jax", ("0.0.1",))
    self_check.check.cache_clear()


def test_the_check_compiles_nothing_and_passes(untested_jax, compiles):
    jax.eval_shape(lambda x: jm.collect(tapped)(jm.Metrics(), x), 1.0)
    assert self_check.check.cache_info().currsize == 3
    assert not compiles


@pytest.mark.parametrize(
    ("module", "name", "nesting"),
    [(search, "may_tap", "grad of scan"), (jaxprs, "differentiates", "grad of custom_jvp")],
)
def test_a_jax_that_goes_around_a_guard_is_refused(
    untested_jax, monkeypatch, module, name, nesting
):
    monkeypatch.setattr(module, name, lambda *_: False)
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=f"miscount a tap under {nesting}.*install jax==0.0.1"
        ):
            results(tapped, 1.0)


def test_a_flax_that_goes_around_its_guard_is_refused(monkeypatch):
    results(tapped, 1.0)
    self_check.check.cache_clear()
    monkeypatch.setattr("flax.__version__", "9")
    monkeypatch.setattr(internals.axes_scan, "pe", internals.axes_scan.pe._module)
    with pytest.raises(RuntimeError, match="under linen's scan with flax 9"):
        results(tapped, 1.0)


def test_an_equinox_whose_loop_has_moved_is_refused(monkeypatch):
    source_of = jaxprs.source_of
    self_check.check.cache_clear()
    monkeypatch.setattr("equinox.__version__", "9")
    monkeypatch.setattr(jaxprs, "source_of", lambda f: source_of(f).replace("bounded.py", "b.py"))
    with pytest.raises(RuntimeError, match="under equinox's bounded while_loop with equinox 9"):
        results(tapped, 1.0)


@pytest.mark.slow
def test_on_a_jax_whose_internals_have_moved_only_collect_is_refused():
    program = """
import sys, jax, jaxmetrics as jm
sys.modules["jax._src.hijax"] = None
assert jax.grad(lambda x: jm.tap_grad("g", jm.tap("x", 2 * x)))(1.0) == 2
jm.collect(abs)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "RuntimeError: collect does not work with JAX" in done.stderr


@pytest.mark.parametrize("flag", FLAGS)
@pytest.mark.slow
def test_with_an_upgrade_flag_taps_are_right_or_refused(flag):
    with getattr(config, flag)(True):
        forward, reverse = jax.custom_jvp(tapped), jax.custom_vjp(tapped)
        forward.defjvp(lambda x, t: (jnp.sin(x[0]), t[0]))
        reverse.defvjp(lambda x: (jnp.sin(x), None), lambda _, back: (back,))
        recomputed = jax.checkpoint(tapped)

        def f(x):
            looped = lax.scan(lambda y, _: (y * recomputed(x), None), x, length=3)[0]
            return looped + forward(x) + reverse(x)

        if flag == "custom_vjp3" and jax.__version_info__ < (0, 11):
            with pytest.raises(RuntimeError, match=r"jax_custom_vjp3.*Turn that flag off"):
                results(jax.grad(f), 1.0)
            return
        slope, found = collected(jax.grad(f), 1.0)
    assert found == {"x": 5}
    assert slope == pytest.approx(jnp.sin(1) ** 3 + 3 * jnp.sin(1) ** 2 * jnp.cos(1) + 2)
