"""`examples/ppo.py` with all its metrics and writers, against the same training with none."""

import contextlib
import io
import tempfile
from pathlib import Path

import jax
import numpy as np
import ppo
import ppo_agent
import timing

import jaxmetrics as jm

UPDATES = 60


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    devices = int(np.gcd(jax.local_device_count(), ppo_agent.NUM_ENVS))
    state = ppo.start_all(devices, seeds=1)
    logged_step = ppo.parallel(ppo.train_step, seeds=1)
    bare_step = ppo.parallel(lambda agent: ppo_agent.update(agent, "device")[0], seeds=1)

    def bare() -> ppo_agent.Agent:
        agent = state[0]
        for _ in range(UPDATES):
            agent, previous = bare_step(agent), agent
            jax.block_until_ready(previous)
        return agent

    def logged() -> tuple[ppo_agent.Agent, jm.Metrics]:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.redirect_stdout(io.StringIO()),
            jm.Reporter(ppo.make_writers(Path(folder), UPDATES)) as reporter,
        ):
            agent, _, metrics = ppo.train(logged_step, state, reporter, UPDATES)
        return agent, metrics

    agent, metrics = logged()
    steps = UPDATES * ppo_agent.ROLLOUT_STEPS * ppo_agent.NUM_ENVS
    assert jm.summarize(metrics.combine())["episode"]["steps"] == steps
    jax.tree.map(np.testing.assert_array_equal, agent.params, bare().params)
    without, with_all = timing.take_turns({"bare": bare, "logged": logged}, rounds=31).values()
    cells = (
        timing.duration(without),
        timing.duration(with_all),
        f"{timing.ratio(with_all, without):.3f}",
    )
    timing.show(
        "PPO", ["Devices", "No metrics", "All metrics and writers", "Ratio"], [[devices, *cells]]
    )
