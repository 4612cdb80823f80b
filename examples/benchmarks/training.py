"""`examples/ppo.py` with all its metrics and writers, against the same training with none."""

import contextlib
import functools
import io
import tempfile
from pathlib import Path

import jax
import numpy as np
import ppo
import ppo_agent
import timing

import jaxmetrics as jm

CADENCES = ppo.REPORT_EVERY, 1  # updates between reports
UPDATES = 2 * ppo.REPORT_EVERY  # in a turn; short turns let the least drift into a pair
ROUNDS = 81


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

    def logged(cadence: int) -> ppo_agent.Agent:
        ppo.REPORT_EVERY = cadence
        agent, _, _ = ppo.train(logged_step, state, reporter, UPDATES)
        reporter.flush()
        return agent

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        jm.Reporter(ppo.make_writers(Path(folder), UPDATES)) as reporter,
    ):
        jax.tree.map(np.testing.assert_array_equal, logged(1).params, bare().params)
        steps, _ = jm.read_run(folder)["loss/value"]
        assert steps[-1] == UPDATES * ppo_agent.ROLLOUT_STEPS * ppo_agent.NUM_ENVS
        runs = {str(n): functools.partial(logged, n) for n in CADENCES}
        times = timing.take_turns({"no metrics": bare, **runs}, ROUNDS)
    rows = [
        [
            name,
            timing.duration(np.divide(x, UPDATES)),
            f"{timing.ratio(x, times['no metrics']):.3f}",
        ]
        for name, x in times.items()
    ]
    timing.show(
        f"PPO on {devices} devices", ["Updates per report", "Time per update", "Ratio"], rows
    )
