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

UPDATES = 3 * ppo.REPORT_EVERY  # in a turn; short turns let the least drift into a pair
ROUNDS = 201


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

    def logged() -> ppo_agent.Agent:
        agent, _, _ = ppo.train(logged_step, state, reporter, UPDATES)
        reporter.flush()
        return agent

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        jm.Reporter(ppo.make_writers(Path(folder), UPDATES)) as reporter,
    ):
        jax.tree.map(np.testing.assert_array_equal, logged().params, bare().params)
        steps, _ = jm.read_run(folder)["loss/value"]
        assert steps[-1] == UPDATES * ppo_agent.ROLLOUT_STEPS * ppo_agent.NUM_ENVS
        without, with_all = timing.take_turns({"bare": bare, "logged": logged}, ROUNDS).values()
    per_update = (timing.duration(np.divide(times, UPDATES)) for times in (without, with_all))
    row = [devices, *per_update, f"{timing.ratio(with_all, without):.3f}"]
    timing.show(
        "PPO, per update", ["Devices", "No metrics", "All metrics and writers", "Ratio"], [row]
    )
