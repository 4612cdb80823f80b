"""Gymnasium workers in processes of their own, a jitted learner, and a controller that merges them.

Each worker plays CartPole with a NumPy policy and keeps a `MetricsLogger`. The learner keeps a
`Metrics` state on its device. The controller joins all of them in one nested dict of results.

python examples/gymnasium_workers.py --out runs/workers
"""

import argparse
import contextlib
import math
import multiprocessing
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmetrics as jm

GAMMA = 0.98
OPTIMIZER = optax.adam(0.2)


def work(connection: Connection, seed: int, steps: int) -> None:
    """Answers each set of weights with a rollout and the worker's results, until it gets None."""
    env, rng, logger = (
        gymnasium.make("CartPole-v1"),
        np.random.default_rng(seed),
        jm.MetricsLogger(),
    )
    observation, _ = env.reset(seed=seed)
    episode_return = 0.0
    while (weights := connection.recv()) is not None:
        rollout = []
        with logger.log_time("seconds", key_for_unit_count="steps", key_for_throughput="speed"):
            for _ in range(steps):
                action = int(rng.logistic() < observation @ weights)
                following, reward, terminated, truncated, _ = env.step(action)
                rollout.append((observation, action, reward, terminated))
                observation, episode_return = following, episode_return + float(reward)
                logger.log_value("steps", 1, reduce="sum", with_throughput=True)
                logger.log_value("right", action, window=math.inf, clear_on_reduce=True)
                if terminated or truncated:
                    logger.log_value("episode/return", episode_return, window=20)
                    logger.log_value("episode/best", episode_return, reduce="max")
                    logger.log_value("episode/count", 1, reduce="sum")
                    observation, episode_return = env.reset()[0], 0.0
        connection.send(
            ([np.array(column) for column in zip(*rollout, strict=True)], logger.reduce())
        )


@contextlib.contextmanager
def workers(count: int, steps: int) -> Iterator[list[Connection]]:
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork
    connections, processes = [], []
    try:
        for seed in range(count):
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=work, args=(theirs, seed, steps)))
            processes[-1].start()
            theirs.close()  # so that a worker's death ends our wait for it
            connections.append(ours)
        yield connections
        for connection, process in zip(connections, processes, strict=True):
            connection.send(None)
            process.join()
    finally:
        for process in processes:
            process.terminate()


class Learner(NamedTuple):
    weights: jax.Array
    optimizer: optax.OptState
    metrics: jm.Metrics


@jax.jit
def learn(learner: Learner, rollouts: list[jax.Array]) -> Learner:
    """One step of REINFORCE on arrays shaped `[time, workers, ...]`."""
    observation, action, reward, terminated = rollouts

    def earlier(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
        value = step[0] + GAMMA * jnp.where(step[1], 0, later)
        return value, value

    survival = jnp.full(reward.shape[1], 1 / (1 - GAMMA))  # the value of never falling
    _, returns = jax.lax.scan(earlier, survival, (reward, terminated), reverse=True)
    advantage = (returns - returns.mean()) / (returns.std() + 1)

    def loss_of(weights: jax.Array) -> jax.Array:
        return (
            optax.sigmoid_binary_cross_entropy(observation @ weights, action) * advantage
        ).mean()

    loss, gradient = jax.value_and_grad(loss_of)(learner.weights)
    change, optimizer = OPTIMIZER.update(gradient, learner.optimizer)
    values = {"loss": loss, "grad_norm": jnp.linalg.norm(gradient), "updates": 1}
    return Learner(learner.weights + change, optimizer, learner.metrics.update(values))


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=1000, help="of each worker for each update")
    parser.add_argument("--updates", type=int, default=5, help="between two reports")
    parser.add_argument("--reports", type=int, default=10)
    parser.add_argument("--out", help="a folder for metrics.jsonl")
    args = parser.parse_args(argv)

    metrics = jm.Metrics({"loss": jm.Mean(), "grad_norm": jm.Max(), "updates": jm.Counter()})
    learner = Learner(jnp.zeros(4), OPTIMIZER.init(jnp.zeros(4)), metrics)
    writers = [jm.writers.Console(), *([jm.writers.Jsonl(args.out)] if args.out else [])]
    controller = jm.MetricsLogger()
    with workers(args.workers, args.steps) as connections, jm.Reporter(writers) as reporter:
        for _ in range(args.reports):
            for _ in range(args.updates):
                for connection in connections:
                    connection.send(np.asarray(learner.weights))
                rollouts, results = zip(*(each.recv() for each in connections), strict=True)
                controller.merge_and_log_n_dicts(results, key="workers")
                batch = [np.stack(parts, axis=1) for parts in zip(*rollouts, strict=True)]
                learner = learn(learner, batch)
            metrics = controller.log_metrics(learner.metrics, key="learner")
            learner = learner._replace(metrics=metrics)
            result = controller.reduce()
            reporter.write(result, result["workers"]["steps"])
    return result


if __name__ == "__main__":
    main()
