"""A `Counter` stops at the ends of its range, and says so."""

import jax
import numpy as np
import pytest

import jaxmetrics as jm

LARGE, MOST = 4 * 10**18, 2**63 - 1


def stopped(end):
    return {"n": end, "_nonfinite": {"n": 1}}


@pytest.mark.parametrize(("sign", "end"), [(1, MOST), (-1, -MOST - 1)])
def test_over_calls_within_a_batch_and_between_devices(sign, end):
    empty = jm.Metrics({"n": jm.Counter()})
    once = empty.update({"n": sign * LARGE})
    twice = once.update({"n": sign * LARGE})
    assert jm.summarize(twice) == {"n": 2 * sign * LARGE}
    thrice = twice.update({"n": sign * LARGE})
    assert jm.summarize(thrice) == jm.summarize(twice.merge(once)) == stopped(end)
    assert jm.summarize(empty.update({"n": np.full(5, sign * LARGE)})) == stopped(end)
    assert jm.summarize(thrice.reset().update({"n": -sign * LARGE})) == stopped(end)


@pytest.mark.parametrize("x64", [False, True])
def test_random_batches_against_python_integers(x64):
    rng = np.random.default_rng(0)
    with jax.enable_x64(x64):
        for size in [3, 100] * 20:
            numbers = rng.integers(-MOST, MOST, size) // int(size**0.5)
            total = sum(numbers.tolist())
            wanted = (
                {"n": total} if abs(total) < MOST else stopped(MOST if total > 0 else -MOST - 1)
            )
            assert jm.summarize(jm.Metrics().log("n", numbers, jm.Counter())) == wanted


def test_unsigned_integers_and_groups():
    with jax.enable_x64():
        values = {"n": jax.numpy.array([2**63 + 5, 7], np.uint64), "code": np.arange(2)}
        metrics = jm.Metrics({"n": jm.By("code", jm.Counter(), 2)}).update(values)
        results = jm.summarize(metrics)
    assert (results["n"].tolist(), results["_nonfinite"]) == ([MOST, 7], {"n": 1})
