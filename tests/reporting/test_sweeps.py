import argparse
import dataclasses
import enum
import functools
import itertools
import json
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm

RATES = [3e-4, 1e-3, 0.1]


def logged(value):
    return jm.Metrics().log("x", value)


def runs(records):
    return [(record.run, record.run_config, record.results["x"]) for record in records]


def test_a_jobs_config_is_flat_plain_and_copied(memory):
    class Activation(enum.Enum):
        RELU = 1

    class Layer(NamedTuple):
        width: int

    @dataclasses.dataclass
    class Config:
        adam: dict
        others: argparse.Namespace
        layers: tuple = (Layer(8), Layer(4))
        widths: tuple = (64, 64)
        activation: Activation = Activation.RELU
        dtype: type = jnp.bfloat16

    others = argparse.Namespace(
        out=Path("a/b"), loss=jnp.tanh, schedule=functools.partial(lambda n: n), tags={"b", "a"}
    )
    adam = {"lr": jnp.float32(3e-4), "betas": np.float32([0.9, 0.99]), "mask": np.ones((40, 40))}
    with jm.Reporter([memory], config=Config(adam, others)) as reporter:
        adam["betas"][:] = 0
        reporter.write({"x": 1}, 0, config={"adam/lr": 0.5, "net": (2, 3)})
        reporter.write({"x": 1}, 0)
    own, plain = memory.records
    config = json.loads(json.dumps(plain.config))
    assert "0x" not in config.pop("others/schedule")
    assert config == {
        "adam/lr": 0.0003,
        "adam/betas": [0.9, 0.99],
        "adam/mask": "float64[40, 40]",
        "others/out": "a/b",
        "others/loss": "tanh",
        "others/tags": ["a", "b"],
        "layers/0/width": 8,
        "layers/1/width": 4,
        "widths": [64, 64],
        "activation": "RELU",
        "dtype": "bfloat16",
    }
    assert (plain.run_config, own.run_config) == ({}, {"adam/lr": 0.5, "net": "(2, 3)"})
    assert own.config == plain.config | own.run_config


def test_nested_vmaps_give_each_setting_its_seeds(reporter, written):
    def train(lr, seed):
        config = {"lr": lr, "env": "pong"}
        return reporter.stream(logged(seed), 0, run="ppo", config=config, when=seed != 1)

    jax.jit(jax.vmap(jax.vmap(train, (None, 0)), (0, None)))(jnp.array(RATES), jnp.arange(4))
    expected = [("ppo", {"lr": x, "env": "pong", "seed": n}, n) for x in RATES for n in (0, 2, 3)]
    assert runs(written()) == expected


def test_report_numbers_the_seeds_of_random_sweeps_as_stream_does(reporter, written):
    random = np.random.default_rng(0)
    values = np.arange(12.0).reshape(3, 4)
    state = jax.vmap(jax.vmap(logged))(values)

    @jax.jit
    @jax.vmap
    @jax.vmap
    def stream(state, lr, depth, step):
        return reporter.stream(state, step, config={"lr": lr, "depth": depth})

    for turn in range(5):
        lr, depth = random.choice(RATES, (3, 4)), random.integers(2, size=(3, 1))
        every_depth = depth.repeat(4, 1)
        pairs = list(zip(lr.ravel().tolist(), every_depth.ravel().tolist(), strict=True))
        expected = [
            (None, {"lr": pair[0], "depth": pair[1], "seed": pairs[:n].count(pair)}, n)
            for n, pair in enumerate(pairs)
        ]
        config = {"lr": jnp.asarray(lr), "depth": depth}
        reporter.report(state, 2 * turn, axes=("seed", "seed"), config=config)
        assert runs(written()[-12:]) == expected
        stream(state, lr, every_depth, np.full((3, 4), 2 * turn + 1))
        assert runs(written()[-12:]) == expected


def test_each_run_of_a_history_has_its_own_config_and_rate(reporter, written):
    counted = jax.vmap(jax.vmap(lambda n: jm.Metrics({"x": jm.Counter()}).update({"x": n})))
    for counts in ([[1, 100], [2, 200]], [[3, 300], [4, 400]]):
        config = {"env": ["a", "b"], "seed": 7}
        state = counted(jnp.array(counts))
        reporter.report(state, "x", axes=("time", "seed"), config=config, rates="x")
    records = written()
    assert [(r.config["env"], r.step) for r in records[:4]] == [
        ("a", 1),
        ("b", 100),
        ("a", 2),
        ("b", 200),
    ]
    slow, fast = (record.results["x_per_second"] for record in records[-2:])
    assert fast == pytest.approx(100 * slow)


def test_a_seed_axis_takes_a_name(reporter, written):
    reporter.report(jax.vmap(logged)(jnp.arange(2.0)), 0, axes="seed", run="a")
    assert runs(written()) == [("a_seed_0", {}, 0), ("a_seed_1", {}, 1)]


@pytest.mark.slow
def test_batches_of_lax_map_are_told_apart(reporter, written):
    def train(seed, named):
        return reporter.stream(logged(seed), 1, config={"seed": seed} if named else None)

    with warnings.catch_warnings(action="error"):
        jax.lax.map(lambda seed: train(seed, True), jnp.arange(5), batch_size=2)
        assert sorted(runs(written()), key=str) == [(None, {"seed": n}, n) for n in range(5)]
    with pytest.warns(UserWarning, match=r"lax\.map.*config="):
        jax.lax.map(lambda seed: train(seed, False), jnp.arange(4), batch_size=2)
        found = runs(written()[5:])
    assert found == [(0, {}, 0), (1, {}, 1), (0, {"repeat": 1}, 2), (1, {"repeat": 1}, 3)]


@pytest.mark.parametrize("streams", [False, True])
def test_two_batches_of_seeds_with_one_config_are_four_runs(tmp_path, streams):
    reporter, options = jm.Reporter([jm.writers.Jsonl(tmp_path)]), {"config": {"lr": 0.1}}
    stream = jax.jit(jax.vmap(lambda x, step: reporter.stream(x, step, **options), (0, None)))
    with pytest.warns(UserWarning, match="step 1 again.*'repeat'"), reporter:
        for batch, step in itertools.product(([1.0, 2.0], [3.0, 4.0]), (1, 2)):
            state = jax.vmap(logged)(jnp.array(batch))
            stream(state, step) if streams else reporter.report(state, step, axes="seed", **options)
            reporter.flush()
    curves = sorted(jm.read_run(folder)["x"][1].tolist() for folder in tmp_path.iterdir())
    assert curves == [[x, x] for x in (1, 2, 3, 4)]


@pytest.mark.slow
def test_lanes_that_collide_raise_and_are_kept_apart(reporter, written):
    train = jax.vmap(lambda x, seed: reporter.stream(logged(x), 0, config={"seed": seed}))
    with pytest.raises(ValueError, match="one run"), pytest.warns(UserWarning, match="'lane'"):
        train(jnp.arange(3.0), jnp.array([5, 6, 5]))
        reporter.flush()
    assert [config for _, config, _ in runs(written())] == [
        {"seed": 5},
        {"seed": 6},
        {"seed": 5, "lane": 2},
    ]


def test_devices_hold_runs_of_their_own_config(reporter, written):
    @jax.pmap
    def train(lr, step):
        return jax.vmap(lambda x: reporter.stream(logged(x), step, config={"lr": lr}))(jnp.ones(2))

    train(np.float32(RATES), np.zeros(3, int))
    found = sorted((record.config["lr"], record.config["seed"]) for record in written())
    assert found == [(lr, seed) for lr in RATES for seed in (0, 1)]
    with pytest.raises(ValueError, match="one run"), pytest.warns(UserWarning, match="'device'"):
        train(np.float32([2, 2, 3]), np.ones(3, int))
        reporter.flush()
    assert len({str(record.run_config) for record in written()}) == 12


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"lr": [0.1, 0.1 + 1e-12], "seed": 0}, ValueError, "compared as float32"),
        ({"lr": np.ones(3)}, ValueError, r"'lr' has shape \(3,\), but the seed axes have \(2,\)"),
        ([0.1, 0.2], TypeError, "dict or a dataclass"),
    ],
)
def test_a_bad_config_raises_in_the_caller(reporter, written, config, error, message):
    with pytest.raises(error, match=message):
        reporter.report(logged(1.0).split(2), 0, axes="seed", config=config)
    assert not written()


def test_a_config_may_be_differentiated_and_sharded(reporter, written):
    @jax.shard_map(in_specs=jax.P("d"), out_specs=jax.P("d"))
    def train(lr):
        def loss(lr):
            reporter.stream(logged(1.0), 0, config={"lr": lr})
            return lr[0] ** 2

        return jax.grad(loss)(lr)

    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        slopes = jax.jit(train)(jax.device_put(np.float32([0.1, 0.5]), jax.P("d")))
    np.testing.assert_allclose(slopes, [0.2, 1])
    assert sorted(record.config["lr"] for record in written()) == [0.1, 0.5]


def test_a_key_or_a_tracer_is_no_config_for_the_host(reporter):
    with pytest.raises(TypeError, match="integer that seeded it"):
        reporter.write({"x": 1}, 0, config={"seed": jax.random.key(0)})
    with pytest.raises(TypeError, match=r"Reporter\.stream"):
        jax.eval_shape(lambda lr: reporter.write({"x": 1}, 0, config={"lr": lr}), 0.1)


@pytest.mark.slow
def test_the_user_chooses_how_arrays_are_shown(reporter, written):
    state = jm.Metrics({"unit": jm.Summary(shape=(128,)), "grid": jm.Mean(shape=(32, 8))})
    reporter.report(state, 0)
    reporter.report(state, 1, prefix="p", kinds={"unit": "line", "grid": "array"})
    reporter.flush()
    reporter.stream(state, 2, kinds={"unit/mean": "image"})
    default, chosen, streamed = (record.kinds for record in written())
    assert (default["unit/mean"], default["grid"]) == ("array", "image")
    assert (chosen["p/unit/mean"], chosen["p/unit/std"], chosen["p/grid"]) == (
        "line",
        "line",
        "array",
    )
    assert (streamed["unit/mean"], streamed["unit/std"]) == ("image", "array")
    with pytest.raises(KeyError, match="Did you mean 'grid'"):
        reporter.report(state, 0, kinds={"gird": "line"})
    with pytest.raises(ValueError, match="Pass one of"):
        reporter.report(state, 0, kinds={"grid": "video"})
