"""Runs the tests of exactness and of taps on a GPU or TPU, if this machine has one."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

ON_ONE_DEVICE = {
    "core": ["grouping", "large_values", "reduce"],
    "stats": ["catalogue", "exactness", "magnitude"],
    "stats/tasks": ["accuracy"],
    "taps": ["collect", "custom_rules", "gradients", "keys", "partials", "stream_taps"],
}


def python(*arguments):
    # With no platform named, JAX prefers an accelerator.
    environment = os.environ | {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parent,
        env=environment,
        capture_output=True,
        text=True,
    )


@functools.cache
def has_accelerator():
    return python("-c", "import jax; print(jax.default_backend())").stdout.strip() != "cpu"


@pytest.mark.slow
@pytest.mark.parametrize("folder", ON_ONE_DEVICE)
def test_the_numbers_are_right_on_an_accelerator(folder):
    if not has_accelerator():
        pytest.skip("there is no accelerator")
    tests = python("-m", "pytest", "-q", *(f"{folder}/test_{n}.py" for n in ON_ONE_DEVICE[folder]))
    assert tests.returncode == 0, tests.stdout
