import dataclasses
import json
import pickle
import resource
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from tests import streams

FORMATS = Path(__file__).parents[1] / "data" / "formats"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "metrics.npz"


@pytest.mark.slow
def test_format_1_opens_whole_and_carries_on():
    """The sample holds every metric of its time, so it fails if a stored field changes meaning."""
    fed, expected = (np.load(FORMATS / f"checkpoint-v1-{name}.npz") for name in ("fed", "results"))
    stored = {key.split("/")[0] for key in expected}
    declared, apart, common = (
        {name: each[name] for name in each.keys() & stored}
        for each in (streams.DECLARED, *streams.stream(0))
    )
    metrics = jm.load(FORMATS / "checkpoint-v1.npz", jm.Metrics(declared))
    values = jax.tree.unflatten(jax.tree.structure((apart, common)), fed.values())
    expected = dict(expected)
    for key in ("quantiles/m/p50", "quantiles/m/p90", "quantiles/m/p99"):
        # The sample has its processor's rounding of a bin's middle, and we give the exact one.
        middle = np.float32(2 ** ((np.floor(36 * np.log2(expected[key])) + 0.5) / 36))
        assert abs(middle - expected[key]) <= np.spacing(middle)
        expected[key] = middle
    streams.assert_same(jm.summarize(jax.jit(streams.extend)(metrics, *values)), expected)


@pytest.mark.parametrize("workers", [2, 5])
def test_a_restored_total_counts_once(path, workers):
    empty = jm.Metrics({"steps": jm.Counter()})
    add = jax.vmap(lambda state, n: state.update({"steps": n}))
    jm.save(path, add(empty.split(2), np.array([30, 30])).combine())
    later = add(jm.load(path, empty).split(workers), 5 * (np.arange(workers) < 2))
    assert jm.summarize(later.combine()) == {"steps": 70}


def test_keys_are_matched_by_name(path):
    jm.save(
        path, jm.Metrics().log("b", 1.0).log("größe@max", 2.0).log("gone", 3.0).log("b", np.nan)
    )
    like = jm.Metrics().log("a", 9.0).log("größe@max", 9.0).log("b", 9.0).log("n", 9, jm.Counter())
    results = jm.summarize(jm.load(path, jax.eval_shape(lambda: like), drop="g*"))
    expected = {"a": np.nan, "b": 1, "größe@max": 2, "n": 0, "_nonfinite": {"b": 1}}
    np.testing.assert_equal(results, expected)


def test_a_saved_key_never_starts_afresh_unasked(path):
    def step(metrics, count=10):
        return metrics.log("train/steps", count, jm.Counter())

    jm.save(path, step(jm.Metrics(), 1000))
    for drop in ((), "steps"):
        with pytest.raises(ValueError, match=r"'train/steps' \(Counter\(\)\).*eval_shape.*drop="):
            jm.load(path, jm.Metrics(), drop=drop)
    resumed = jm.load(path, jax.eval_shape(step, jm.Metrics()))
    assert jm.summarize(step(resumed)) == {"train": {"steps": 1010}}
    assert jm.summarize(jm.load(path, jm.Metrics(), drop="train")) == {}


def test_leading_axes_are_kept_and_never_guessed(path):
    seeds = jax.vmap(lambda x: jm.Metrics().log("x", x))(jnp.array([1.0, 2.0]))
    jm.save(path, seeds)
    plain = jm.Metrics({"x": jm.Mean(), "new": jm.Sum()})
    np.testing.assert_equal(jm.summarize(jm.load(path, plain)), {"x": [1, 2], "new": [0, 0]})
    assert jm.load(path, seeds).batch_shape == (2,)
    with pytest.raises(ValueError, match=r"\(2,\), but like has \(3,\)"):
        jm.load(path, plain.split(3))


def test_a_changed_recipe_raises_but_a_new_transform_does_not(path):
    def declared(size):
        return jm.Metrics({"x": jm.From("r", jm.Window(size), transform=lambda r: 2 * r)})

    jm.save(path, declared(3).update({"r": 1.0}))
    assert jm.summarize(jm.load(path, declared(3))) == {"x": 2.0}
    with pytest.raises(ValueError, match=r"'x' was saved as .*size=3.* declared as .*size=4"):
        jm.load(path, declared(4))
    with jax.enable_x64(True), pytest.raises(ValueError, match="jax_enable_x64"):
        jm.load(path, declared(3))


def test_a_users_metric_keeps_its_dtypes_and_may_not_change_its_state(path):
    def custom(field, default=0):
        @dataclasses.dataclass(frozen=True)
        class Latest(jm.Metric):
            setting: int = default

            def init(self):
                return {field: jnp.zeros(2, jnp.bfloat16)}

            def update(self, state, batch):
                return {field: batch.values.astype(jnp.bfloat16)}

            def merge(self, a, b):
                return b

            def compute(self, state):
                return state[field]

        return jm.Metrics({"x": Latest()})

    jm.save(path, custom("a").update({"x": np.array([1.5, -2])}))
    assert jm.summarize(jm.load(path, custom("a")))["x"].tolist() == [1.5, -2]
    with pytest.raises(ValueError, match="'x' was saved with the state"):
        jm.load(path, custom("b"))
    with pytest.raises(ValueError, match=r"setting=0.*setting=5"):
        jm.load(path, custom("a", default=5))


def test_a_cut_or_damaged_file_never_loads_wrongly(path):
    metrics = jm.Metrics().log("x", 1.5)
    jm.save(path, metrics)
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="not a whole jaxmetrics checkpoint"):
            jm.load(path, metrics)
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            assert jm.summarize(jm.load(path, metrics)) == {"x": 1.5}
        except ValueError as error:
            assert "not a whole jaxmetrics checkpoint" in str(error)


def manifest(content):
    return lambda file: np.savez(file, manifest=np.frombuffer(json.dumps(content).encode(), "u1"))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: pickle.dump({"x": 1}, file), "another program"),
        (lambda file: np.save(file, np.ones(3)), "another program"),
        (lambda file: np.savez(file, x=np.ones(3)), "another program"),
        (lambda file: np.savez(file, manifest=np.array([{}])), "another program"),
        (manifest([1]), "another program"),
        (manifest({"format": "other", "version": 1}), "another program"),
        (manifest({"format": "jaxmetrics-checkpoint", "version": 2}), "format 2.*Upgrade"),
    ],
)
def test_a_foreign_or_newer_file(tmp_path, write, message):
    with open(tmp_path / "file", "wb") as file:
        write(file)
    with pytest.raises(ValueError, match=message):
        jm.load(tmp_path / "file", jm.Metrics())


@pytest.mark.slow
def test_a_full_disk_or_a_kill_during_save_leaves_the_last_good_file(path):
    good = jm.Metrics().log("x", 1.0)
    jm.save(path, good)
    program = f"""
import resource, signal, sys
import jaxmetrics as jm
metrics = jm.Metrics().log("x", 2.0)
resource.setrlimit({resource.RLIMIT_CORE}, (0, 0))
resource.setrlimit({resource.RLIMIT_FSIZE}, (300, 300))
try:
    jm.save(sys.argv[1], metrics)
except OSError as error:
    print(error, flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the system now kills us in mid-write
jm.save(sys.argv[1], metrics)
"""
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert done.returncode == -signal.SIGXFSZ
    assert f"Could not write to {path}" in done.stdout
    assert jm.summarize(jm.load(path, good)) == {"x": 1.0}
    jm.save(path, good)
    assert list(path.parent.iterdir()) == [path]
