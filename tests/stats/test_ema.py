"""The powers behind `Ema.extend` and discounted returns, in the form that a TPU gets."""

import jax
import numpy as np
import pytest

from jaxmetrics.stats.ema import decay_over


@pytest.mark.parametrize("log_factor", [0.0, -1e-7, np.log(0.999), np.log(0.5), -np.inf])
def test_a_tpu_needs_no_exponential(log_factor, monkeypatch):
    steps = np.append(np.arange(5000), [2**20 - 1, 2**32 - 1]).astype(np.uint32)
    decay = jax.jit(lambda steps: decay_over(steps, log_factor))
    assert "exponential" not in decay.trace(steps).lower(lowering_platforms=("tpu",)).as_text()

    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, tpu, default: tpu(x))
    keep, lose = jax.jit(lambda steps: decay_over(steps, log_factor))(steps)
    exponent = max(log_factor, -1e3) * steps.astype(float)
    np.testing.assert_allclose(keep, np.exp(exponent), 1e-6, 1e-36)
    np.testing.assert_allclose(lose, -np.expm1(exponent), 1e-6)
