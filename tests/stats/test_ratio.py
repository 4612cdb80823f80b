"""Both sums of a `Ratio` cover the same observations."""

import jax
import numpy as np

import jaxmetrics as jm


def test_an_observation_masked_on_either_side_is_left_out_of_both():
    rng = np.random.default_rng(0)
    above, below = rng.random((2, 6, 40), np.float32)
    has_above, has_below = rng.random((2, 6, 40)) < 0.7
    codes, both = np.arange(6) % 2, has_above & has_below
    ratio = jm.Ratio("above", "below")
    empty = jm.Metrics({"ratio": ratio, "groups": jm.By("code", ratio, 2)})
    values = {"above": jm.Masked(above, has_above), "below": jm.Masked(below, has_below)}

    def wanted(rows):
        return above[rows][both[rows]].sum() / below[rows][both[rows]].sum()

    for feed in (jm.Metrics.update, jm.Metrics.extend):
        results = jm.summarize(jax.jit(feed)(empty, values | {"code": codes}))
        np.testing.assert_allclose(results["ratio"], wanted(codes >= 0), 1e-6)
        np.testing.assert_allclose(
            results["groups"], [wanted(codes == 0), wanted(codes == 1)], 1e-6
        )


def test_with_two_shapes_a_mask_applies_to_its_own_side():
    tokens = jm.Masked(np.ones((2, 3)), np.array([[1, 1, 0], [1, 0, 0]]))
    metrics = jm.Metrics({"ratio": jm.Ratio("loss", "bytes")})
    assert jm.summarize(metrics.update({"loss": tokens, "bytes": np.array([4, 2])})) == {
        "ratio": 0.5
    }
