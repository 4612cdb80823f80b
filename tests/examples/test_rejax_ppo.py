import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxmetrics as jm

SCRIPT = Path(__file__).parents[2] / "examples/rejax_ppo.py"
STEPS = [8192, 16384]


@pytest.mark.end_to_end
def test_each_seed_logs_training_apart_from_evaluation(tmp_path):
    command = [sys.executable, SCRIPT, "--seeds", "2", "--steps", "16384", "--out", tmp_path]
    subprocess.run(command, check=True, timeout=600)
    runs = [jm.read_run(tmp_path / f"seed_{seed}") for seed in (0, 1)]
    for run in runs:
        assert run["train/return"][0].tolist() == run["train/steps"][1].tolist() == STEPS
        np.testing.assert_array_equal(run["train/return"][1], run["train/length"][1])
        assert run["train/return"][1][-1] > run["train/return"][1][0]
        assert run["eval/return"][1].min() > 10
        layers = {key for key in run if key.startswith("actor/grad_norm/")}
        assert {"actor/grad_norm/total", "actor/grad_norm/params/features"} < layers
    assert runs[0]["train/return"][1][-1] != runs[1]["train/return"][1][-1]
