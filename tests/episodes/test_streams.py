"""Random streams against the oracle, and the state's stability along them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from tests.episodes import oracle
from tests.episodes.oracle import ENVS, FULL, PLAIN, TICKS, assert_close, dense, part

CONFIGURATIONS = {
    "same step": (PLAIN, False),
    "next step": ({"autoreset": "next_step"}, False),
    "vector": ({"autoreset": "same_step", "gamma": 1.0, "reward": np.zeros((2, 3))}, True),
    "myopic": ({"autoreset": "same_step", "gamma": 0.0, "limit": 2}, False),
    "everything": (FULL, True),
}


def types_of(tree):
    return jax.tree.structure(tree), list(map(jax.typeof, jax.tree.leaves(tree)))


@pytest.mark.parametrize(("settings", "optional"), CONFIGURATIONS.values(), ids=CONFIGURATIONS)
def test_rollout_matches_the_oracle(settings, optional):
    for seed in range(10):
        steps = oracle.stream(seed, settings, optional=optional)
        _, finished = jm.Episodes(ENVS, **settings).rollout(**steps)
        assert_close(dense(finished), oracle.expected(settings, steps))


@pytest.mark.slow
def test_steps_equal_one_rollout():
    steps = oracle.stream(0, FULL)
    stepped, results = jm.Episodes(ENVS, **FULL), []
    for tick in range(TICKS):
        stepped, finished = stepped.step(**part(steps, tick))
        results.append(finished)
    rolled, finished = jm.Episodes(ENVS, **FULL).rollout(**steps)

    assert_close(dense(jax.tree.map(lambda *ticks: np.stack(ticks), *results)), dense(finished))
    for ours, theirs in zip(jax.tree.leaves(stepped), jax.tree.leaves(rolled), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5)


@pytest.mark.slow
def test_the_declaration_matches_what_is_finished():
    steps = oracle.stream(1, FULL)
    episodes = jm.Episodes(ENVS, **FULL)
    metrics = jm.Metrics(episodes.metrics()).extend(episodes.rollout(**steps)[1])
    assert_close(oracle.summarized(metrics), oracle.summary(oracle.expected(FULL, steps)))


def test_reset_starts_afresh_and_complete_waits_for_every_environment():
    for seed, everyone_finishes in [(0, False), (3, True)]:
        steps = oracle.stream(seed, FULL)
        steps["done"] = (steps["done"] | (np.arange(TICKS)[:, None] % 4 == 0)) & (
            everyone_finishes | (np.arange(ENVS) > 0)
        )
        used, _ = jm.Episodes(ENVS, **FULL).rollout(**steps)
        assert bool(used.complete) == everyone_finishes
        assert not used.reset().complete
        assert_close(dense(used.reset().rollout(**steps)[1]), oracle.expected(FULL, steps))


@pytest.mark.slow
def test_state_is_stable_and_donatable_under_strict_promotion():
    steps, traces = oracle.stream(2, FULL), []

    def step(episodes, tick):
        traces.append(None)
        return episodes.step(**tick)

    step = jax.jit(step, donate_argnums=0)
    episodes, results = jm.Episodes(ENVS, **FULL), []
    types = types_of(episodes)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for tick in range(TICKS):
            leaves = jax.tree.leaves(episodes)
            assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == len(leaves)
            episodes, finished = step(episodes, part(steps, tick))
            assert all(leaf.is_deleted() for leaf in leaves)
            assert types_of(episodes) == types
            results.append(finished)
        step(episodes.reset(), part(steps, 0))

    assert len(traces) == 1
    assert all(leaf.shape[0] == ENVS and leaf.size for leaf in types[1])
    stacked = jax.tree.map(lambda *ticks: np.stack(ticks), *results)
    assert_close(dense(stacked), oracle.expected(FULL, steps))


def test_no_gradient_flows_through_episodes():
    def loss(reward):
        episodes = jm.Episodes(2, autoreset="same_step", gamma=0.5, info={"x@max": 0.0})
        done = jnp.array([True, False])
        state = episodes.step(reward, done, info={"x": reward}, discount=reward)
        return sum(jnp.sum(leaf) for leaf in jax.tree.leaves(state)) + 3 * reward.sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(jnp.ones(2)), [3, 3])


@pytest.mark.slow
def test_x64_mode_keeps_double_precision():
    steps = oracle.stream(3, oracle.SMALL)
    steps["reward"] = steps["reward"].astype(np.float64) / 3
    with jax.enable_x64():
        start = jm.Episodes(ENVS, **oracle.SMALL)
        episodes, finished = start.rollout(**steps)
        assert types_of(episodes) == types_of(start)
    assert_close(dense(finished), oracle.expected(oracle.SMALL, steps), tolerance=1e-13)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.int8, np.int64, np.float64, bool])
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_inputs_of_any_dtype_are_widened(dtype, array):
    steps = oracle.stream(4, PLAIN, optional=False, spoilt=0)
    steps["reward"] = (steps["reward"] * 10).astype(dtype)
    given = {key: array(value.astype(dtype)) for key, value in steps.items()}
    _, finished = jm.Episodes(ENVS, **PLAIN).rollout(**given)
    steps["reward"] = steps["reward"].astype(np.float64)
    assert_close(dense(finished), oracle.expected(PLAIN, steps))


@pytest.mark.parametrize("ticks", [1, 16, 17])
def test_the_accelerators_rollout_matches_the_oracle_across_calls(ticks, monkeypatch):
    def on_an_accelerator(*arguments, default, **others):
        return default(*arguments)

    monkeypatch.setattr(jax.lax, "platform_dependent", on_an_accelerator)
    # Settings that no other test has compiled for.
    settings = {key: FULL[key] for key in ("info", "reward_transform")} | PLAIN | {"min_length": 7}
    for seed in range(5):
        steps = part(oracle.stream(seed, settings), slice(2 * ticks))
        steps["done"][:, 0] = steps["truncated"][:, 0] = steps["first"][:, 0] = False
        steps["done"][-1] = True
        episodes, _ = jm.Episodes(ENVS, **settings).rollout(**part(steps, slice(ticks)))
        _, finished = episodes.rollout(**part(steps, slice(ticks, None)))
        assert_close(dense(finished), part(oracle.expected(settings, steps), slice(ticks, None)))
