"""The PPO examples with all their metrics and writers, against the same training with none."""

import contextlib
import functools
import io
import tempfile
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import ppo
import ppo_agent
import ppo_in_one_jit
import timing

import jaxmetrics as jm

ROUNDS = {32: 41, 128: 21}  # by the number of environments
CADENCES = ppo.REPORT_EVERY, 1  # updates between reports
UPDATES = 2 * ppo.REPORT_EVERY  # in a turn; short turns let the least drift into a pair


def measure(devices: int, num_envs: int) -> dict[str, list[float]]:
    """The seconds of each turn, by what is logged."""
    state = ppo.start_all(devices, 1, num_envs)
    logged_step = ppo.parallel(ppo.train_step, seeds=1)
    bare_step = ppo.parallel(lambda agent: ppo_agent.update(agent, "device")[0], seeds=1)

    def unreported(step: Callable[[Any], Any], current: Any) -> Any:
        for _ in range(UPDATES):
            current, previous = step(current), current
            jax.block_until_ready(previous)
        return current

    def logged(cadence: int) -> ppo_agent.Agent:
        ppo.REPORT_EVERY = cadence
        agent, _, _ = ppo.train(logged_step, state, reporter, UPDATES)
        reporter.flush()
        return agent

    bare = functools.partial(unreported, bare_step, state[0])
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        jm.Reporter(ppo.make_writers(Path(folder), UPDATES)) as reporter,
    ):
        jax.tree.map(np.testing.assert_array_equal, logged(1).params, bare().params)
        steps, _ = jm.read_run(folder)["loss/value"]
        assert steps[-1] == UPDATES * ppo_agent.ROLLOUT_STEPS * num_envs
        runs = {
            "no metrics": bare,
            "no reports": functools.partial(unreported, logged_step, state),
            **{str(n): functools.partial(logged, n) for n in CADENCES},
        }
        return timing.take_turns(runs, ROUNDS[num_envs])


def in_one_jit() -> None:
    """One seed of `ppo_in_one_jit.py`, with its reports and without them."""

    def bare(seed: jax.Array) -> ppo_agent.Agent:
        def update(agent: ppo_agent.Agent, _: None) -> tuple[ppo_agent.Agent, None]:
            return ppo_agent.update(agent)[0], None

        return jax.lax.scan(update, ppo_agent.init(seed), length=updates)[0]

    updates = 40 if timing.on_accelerator() else UPDATES
    silent: Any = types.SimpleNamespace(stream=lambda metrics, *args, **kwargs: metrics)
    with (
        tempfile.TemporaryDirectory() as folder,
        jm.Reporter([jm.writers.Jsonl(folder), jm.writers.TensorBoard(folder)]) as reporter,
    ):
        programs = {
            "no metrics": bare,
            "metrics": lambda seed: ppo_in_one_jit.train(seed, silent, updates),
            "metrics and stream": lambda seed: ppo_in_one_jit.train(seed, reporter, updates),
        }
        runs = {name: functools.partial(jax.jit(each), 0) for name, each in programs.items()}
        assert jm.summarize(runs["metrics"]()[2])["episode"]["return"] > 20
        times = timing.take_turns(runs, rounds=9)
    rows = [
        [
            name,
            timing.duration(np.divide(x, updates)),
            f"{timing.ratio(x, times['no metrics']):.3f}",
        ]
        for name, x in times.items()
    ]
    timing.show("PPO in one jit", ["Logging", "Time per update", "Ratio"], rows)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    warnings.filterwarnings("ignore", ".* goes back from step")  # every turn starts from one state
    in_one_jit()
    if timing.on_accelerator():
        return
    devices = int(np.gcd(jax.local_device_count(), min(ROUNDS)))
    rows = []
    for num_envs in ROUNDS:
        times = measure(devices, num_envs)
        for name, each in times.items():
            ratio = timing.ratio(each, times["no metrics"])
            rows.append([num_envs, name, timing.duration(np.divide(each, UPDATES)), f"{ratio:.3f}"])
    header = ["Environments", "Updates per report", "Time per update", "Ratio"]
    timing.show(f"PPO on {devices} devices", header, rows)
