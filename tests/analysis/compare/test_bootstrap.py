import tracemalloc

import numpy as np
import pytest
from scipy import stats

from jaxmetrics.analysis.compare import bootstrap
from jaxmetrics.analysis.compare.bootstrap import across_seeds


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 8, 20])
@pytest.mark.parametrize(("shape", "least"), [(np.positive, 0.93), (np.exp, 0.88)])
def test_bands_hold_the_truth_at_their_rate(seeds, shape, least):
    truth = stats.trim_mean(shape(stats.norm.ppf(np.linspace(0, 1, 10**4)[1:-1])), 0.25)
    values = shape(np.random.default_rng(0).normal(size=(seeds, 5000)))
    band = across_seeds([(np.arange(5000), seed) for seed in values])
    assert least <= np.mean((band.low <= truth) & (truth <= band.high)) <= 0.98


@pytest.mark.parametrize("sizes", [[2] * 8, [2, 9, 3]], ids=["8 tasks", "unequal seeds"])
def test_intervals_over_tasks_hold_the_truth_at_their_rate(sizes):
    random = np.random.default_rng(0)
    centres = random.normal(0, 0.7, (len(sizes), 1))
    truth = stats.trim_mean(random.normal(centres, 0.5, (len(sizes), 10**5)), 0.25, axis=None)
    covered = []
    for _ in range(800):
        scores = [random.normal(centre, 0.5, n) for centre, n in zip(centres, sizes, strict=True)]
        low, high = bootstrap.stratified_interval(scores, bootstrap.interquartile_mean, 300)
        covered.append(low <= truth <= high)
    assert 0.92 <= np.mean(covered) <= 0.985  # 93% to 98%, and the noise of 800 trials


@pytest.mark.parametrize("scores", [[1, 3], [1, 2, 7]])
def test_the_interval_of_a_plain_mean_is_students(scores):
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    ends = bootstrap.stratified_interval([np.array(scores)], bootstrap.interquartile_mean, 10_000)
    band = across_seeds([(np.arange(1), [score]) for score in scores])
    for found in (ends, [*band.low, *band.high]):
        np.testing.assert_allclose(found, expected, atol=0.02 * np.ptp(expected))


@pytest.mark.parametrize("seed", range(5))
def test_tasks_weigh_the_same_in_the_interquartile_mean(seed):
    strata = [np.random.default_rng(seed + size).normal(size=size) for size in (2, 4, 6)]
    copies = [np.repeat(stratum, 12 // len(stratum)) for stratum in strata]
    expected = stats.trim_mean(copies, 0.25, axis=None)
    assert bootstrap.interquartile_mean(strata) == pytest.approx(expected)


@pytest.mark.parametrize("count", [2, 3, 8, 13])
def test_band_agrees_with_scipy(count):
    values = np.random.default_rng(count).normal(size=(count, 600))
    curves = [(np.arange(600), seed) for seed in values]
    band = across_seeds(curves, interval="percentile")
    np.testing.assert_allclose(band.middle, stats.trim_mean(values, 0.25), atol=1e-12)
    interval = stats.bootstrap(
        (values[:, ::50],),
        lambda sample, axis: stats.trim_mean(sample, 0.25, axis),
        method="percentile",
        rng=0,
    ).confidence_interval
    np.testing.assert_allclose([band.low[::50], band.high[::50]], interval, atol=0.15)
    np.testing.assert_array_equal(across_seeds(curves[::-1], interval="percentile"), band)


def test_band_of_many_seeds_at_differing_steps_takes_little_memory():
    steps = np.cumsum(np.random.default_rng(0).integers(1, 2000, (300, 500)), axis=1)
    tracemalloc.start()
    band = across_seeds([(each, 2.0 * each) for each in steps])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * 2**20
    assert band.steps[[0, -1]].tolist() == [steps[:, 0].max(), steps[:, -1].min()]
    np.testing.assert_allclose(band[1:], [2 * band.steps] * 3)


@pytest.mark.parametrize("count", [100, 101])
def test_a_band_over_tasks_has_at_most_100_steps(count):
    steps = np.arange(count)
    band = bootstrap.across_tasks([[(steps, steps * 1.0)], [(steps, steps * 3.0)]])
    assert (len(band.steps), band.steps[0], band.steps[-1]) == (100, 0, count - 1)
    np.testing.assert_array_equal(band.middle, 2 * band.steps)
    assert np.isnan(band.low).all()  # one run of each task shows no spread
