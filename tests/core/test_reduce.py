"""What `Batch.reduce` makes of the functions and codes that a user's metric gives it."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from tests.core.forms import forms_of

X = np.arange(9, dtype="f4").reshape(3, 3)


def batch_of(x):
    return jm.Batch(jnp.asarray(x), jnp.ones(x.shape, bool), jnp.ones(x.shape))


def measuring(statistic, size=()):
    """A metric that adds up a statistic of each batch, whose values keep their dtype."""

    class Measuring(jm.protocol.Unordered):
        flat = False

        def prepare(self, x):
            return x

        def init(self):
            return jnp.zeros(size)

        def measure(self, batch):
            return statistic(batch).rounded()

        def merge(self, a, b):
            return a + b

        def compute(self, state):
            return state

    return Measuring()


def result(metric, **values):
    return jm.summarize(jm.Metrics({"x": metric}).update(values))["x"]


@pytest.mark.parametrize("kind", ["sums", "counts", "maxima"])
@pytest.mark.parametrize("keepdims", [False, True])
def test_a_function_that_changes_the_shape_is_refused(kind, keepdims):
    with pytest.raises(ValueError, match=r"shape \(3, 3\) into \(3,.*element by element"):
        batch_of(X).reduce(**{kind: [lambda x: x.sum(-1, keepdims=keepdims)]})


def test_a_constant_counts_for_each_observation_even_with_nothing_to_mask():
    metric = measuring(lambda batch: batch.reduce(sums=[lambda x: jnp.float32(2)]).sums[0])
    assert result(metric, x=np.arange(5)) == 10


def test_floats_are_not_counted():
    with pytest.raises(TypeError, match="counts= that gives floats"):
        batch_of(X).reduce(counts=[lambda x: x / 2])


def test_given_may_hold_arrays_under_by():
    def statistic(batch):
        return batch.reduce(sums=[lambda x, c: c[0] * x + c[1]], given=jnp.array([2.0, 1])).sums[0]

    found = result(jm.By("g", measuring(statistic), 2), x=X, g=np.array([0, 1, 0]))
    assert found.tolist() == [np.sum(2 * X[::2] + 1), np.sum(2 * X[1] + 1)]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_codes_too_narrow_to_hold_their_number(dtype):
    metric = measuring(lambda batch: batch.reduce(by=(lambda x: x, 256)).count, 256)
    x = np.array([0, 100, 127, 127], dtype)
    assert result(metric, x=x).tolist() == np.bincount(x, minlength=256).tolist()
    found = result(jm.By("g", metric, 2), x=x, g=np.array([0, 0, 1, 1]))
    assert found.tolist() == [np.bincount(each, minlength=256).tolist() for each in (x[:2], x[2:])]


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("features", [(), (2,)])
def test_one_observation_goes_to_its_bin(platform, features):
    with forms_of(platform):
        found = result(jm.Histogram(range(9), shape=features), x=jnp.ones(features))
    np.testing.assert_array_equal(found, np.broadcast_to(np.arange(10) == 2, (*features, 10)))
