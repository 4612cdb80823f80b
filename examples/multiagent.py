"""Per-agent returns, termination reasons and outcome rates in jaxmarl's SMAX battles.

python examples/multiagent.py
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import jaxmarl

import jaxmetrics as jm

OUTCOMES = ("win", "draw", "loss")


def act(env: Any, key: jax.Array, state: Any) -> dict[str, jax.Array]:
    """Every unit shoots if it can, and otherwise moves at random."""
    allowed, keys = env.get_avail_actions(state), jax.random.split(key, env.num_agents)
    actions = {}
    for agent, key in zip(env.agents, keys, strict=True):
        shoots = jnp.arange(allowed[agent].size) >= env.num_movement_actions
        actions[agent] = jax.random.categorical(key, jnp.log(allowed[agent]) + 10 * shoots)
    return actions


def ending(env: Any, state: Any) -> dict[str, Any]:
    """Why each battle would be over now, and how it would have gone for the allies."""
    allies = state.unit_alive[:, : env.num_allies].any(axis=-1)
    enemies = state.unit_alive[:, env.num_allies :].any(axis=-1)
    timeout = state.step > env.max_steps  # SMAX checks its limit before it counts the step
    code = jnp.where(allies == enemies, 1, jnp.where(allies, 0, 2))
    return {
        "reason": jm.episodes.done_reasons(
            {"allies_dead": ~allies, "enemies_dead": ~enemies, "timeout": timeout}
        ),
        "outcome": jm.episodes.outcomes(code, names=OUTCOMES),
    }


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--battles", type=int, default=256)
    parser.add_argument("--units", type=int, default=3, help="on each side")
    args = parser.parse_args(argv)

    env = jaxmarl.make(
        "SMAX",
        num_allies=args.units,
        num_enemies=args.units,
        map_width=16,
        map_height=16,
        max_steps=30,
    )
    # `step_env` does not reset, so a battle's last state can be read. `limit` ignores what follows.
    rewards = dict.fromkeys(env.agents, 0.0)
    episodes = jm.Episodes(args.battles, autoreset="same_step", reward=rewards, limit=1)
    metrics = jm.Metrics({"episode": episodes.metrics()})

    def env_step(key: jax.Array, state: Any) -> Any:
        action_key, env_key = jax.random.split(key)
        return env.step_env(env_key, state, act(env, action_key, state))

    def step(carry: Any, key: jax.Array) -> tuple[Any, Any]:
        state, episodes = carry
        _, state, reward, done, _ = jax.vmap(env_step)(jax.random.split(key, args.battles), state)
        episodes, finished = episodes.step(reward, done["__all__"])
        return (state, episodes), finished | jm.episodes.at_end(finished, ending(env, state))

    @jax.jit
    def play(key: jax.Array) -> jm.Metrics:
        reset_key, key = jax.random.split(key)
        _, state = jax.vmap(env.reset)(jax.random.split(reset_key, args.battles))
        keys = jax.random.split(key, env.max_steps + 1)
        _, finished = jax.lax.scan(step, (state, episodes), keys)
        return metrics.log("episode", finished)  # which declares the reasons and outcomes as means

    metrics = play(jax.random.key(0))
    with jm.Reporter([jm.writers.Console()]) as reporter:
        reporter.report(metrics, step="episode/steps")
    return jm.summarize(metrics)


if __name__ == "__main__":
    main()
