import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxmetrics as jm
from tests.writers.samples import write_all
from tests.writers.stored import tensorboard_curves

SCRIPT = Path(__file__).parents[2] / "examples/ppo.py"
STEPS_PER_UPDATE = 128 * 128


def run(*arguments):
    command = [sys.executable, SCRIPT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.mark.end_to_end
def test_full_run_learns_and_replaces_an_earlier_one(tmp_path):
    for writer in (jm.writers.Jsonl(tmp_path), jm.writers.TensorBoard(tmp_path)):
        write_all(writer, [jm.Record(step, {"episode/return": -1}) for step in (10**5, 10**9)])
    child = run("--devices", 2, "--out", tmp_path)
    assert child.returncode == 0, child.stderr
    assert "(100%)" in child.stdout
    assert Image.open(tmp_path / "curves.png").format == "PNG"

    curves = jm.read_run(tmp_path)
    steps, returns = curves["episode/return"]
    assert steps.tolist() == [update * STEPS_PER_UPDATE for update in range(4, 61, 4)]
    assert returns[0] < 100
    assert returns[-1] > 400
    np.testing.assert_array_equal(curves["episode/length"][1], returns)  # a reward of 1 a step
    for key in ("loss/value", "entropy", "grad_norm", "episode/steps_per_second"):
        assert (curves[key][1] > 0).all()

    assert tensorboard_curves(tmp_path) == {
        key: list(zip(steps.tolist(), values.astype(np.float32).tolist(), strict=True))
        for key, (steps, values) in curves.items()
    }


@pytest.mark.end_to_end
def test_each_seed_gets_a_subfolder(tmp_path):
    child = run("--devices", 4, "--seeds", 2, "--updates", 5, "--out", tmp_path)
    assert child.returncode == 0, child.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["curves.png", "seed_0", "seed_1"]
    first, second = (jm.read_run(tmp_path / f"seed_{seed}")["episode/return"] for seed in (0, 1))
    assert first[0].tolist() == second[0].tolist() == [4 * STEPS_PER_UPDATE, 5 * STEPS_PER_UPDATE]
    assert (first[1] != second[1]).all()


@pytest.mark.end_to_end
def test_folder_with_other_seeds_is_refused(tmp_path):
    write_all(jm.writers.Jsonl(tmp_path), [jm.Record(1, {"a": 1}, run=2)])
    child = run("--seeds", 2, "--out", tmp_path)
    assert child.returncode == 1
    assert "seed_2 holds a run" in child.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["seed_2"]
