import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmetrics as jm


def run(*commands):
    program, root = [sys.executable, "-m", "tests.devices.process"], Path(__file__).parents[2]
    processes = [subprocess.Popen([*program, *arguments], cwd=root) for arguments in commands]
    try:
        assert [process.wait(300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


@pytest.mark.end_to_end
def test_two_processes_report_what_one_does(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    one, two = tmp_path / "one", tmp_path / "two"
    run([one], [two, address, "0"], [two, address, "1"])

    expected, actual = jm.read_run(one / "process_0"), jm.read_run(two / "process_0")
    assert actual.keys() == expected.keys()
    for key, (steps, values) in expected.items():
        assert actual[key][0].tolist() == steps.tolist() == [2 if "local/" in key else 1]
        np.testing.assert_allclose(actual[key][1][0], values[0], 1e-6, err_msg=key)
    assert not (two / "process_1").exists()

    (mean_return,) = expected["jit/episode/return"][1]
    assert actual["pmap/episode/return"][1] == actual["stream/episode/return"][1] == mean_return
    meshes = []
    for rank, callbacks in enumerate([5, 4]):
        outcome = json.loads((two / f"outcome_{rank}.json").read_text())
        assert outcome["returns"] == pytest.approx([mean_return] * 2)
        assert outcome["callbacks"] == callbacks
        meshes.append(outcome["meshes"])
        assert "after split(1)" in meshes[-1].pop("differs")
    for case, first in meshes[0].items():
        second = meshes[1][case]
        if case.count(",") == 3:
            assert first + second == [1.5], case
        else:  # process 1 cannot tell these from a mesh of its own
            assert first == [], case
            assert "starts with a device of process 0" in second, case


def test_only_process_0_writes_without_jax_distributed(monkeypatch):
    jax.devices()  # on a TPU slice, this finds the other processes
    for index in (0, 1):
        monkeypatch.setattr(jax, "process_index", lambda index=index: index)
        with jm.Reporter([memory := jm.writers.Memory()]) as reporter:
            reporter.write({"x": 1}, 1)
        assert len(memory.records) == (index == 0)
