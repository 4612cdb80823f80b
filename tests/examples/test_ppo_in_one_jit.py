import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxmetrics as jm

SCRIPT = Path(__file__).parents[2] / "examples/ppo_in_one_jit.py"
STEPS_PER_UPDATE = 128 * 128


@pytest.mark.end_to_end
def test_each_seed_streams_its_own_run(tmp_path):
    command = [sys.executable, SCRIPT, "--seeds", "2", "--updates", "9", "--out", tmp_path]
    printed = subprocess.check_output(command, text=True, timeout=600)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["curves.png", "seed_0", "seed_1"]
    last = []
    for seed in (0, 1):
        steps, returns = jm.read_run(tmp_path / f"seed_{seed}")["episode/return"]
        assert steps.tolist() == [update * STEPS_PER_UPDATE for update in (4, 8, 9)]
        assert returns[-1] > returns[0]
        assert re.search(rf"seed_{seed} +{returns[-1]:.1f}\n", printed)
        last.append(returns[-1])
    assert last[0] != last[1]
