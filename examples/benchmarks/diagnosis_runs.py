"""The runs on which `diagnose` is measured. Every third of each list was held out.

The rules were tuned on the others. These, whose seeds are over 99, were trained once the rules
were fixed. After a change to the rules, give them new seeds.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from diagnosis_ppo import Ppo
from diagnosis_training import (
    CODE,
    FAULT_STEP,
    STEPS,
    Batch,
    Change,
    Data,
    Training,
    clusters,
    passages,
)


class Fault(NamedTuple):
    """A healthy training, what breaks it, and the curve that should show it.

    The fault is *visible* from the first report at which that curve differs from the healthy
    training's by a factor of 4, or of 2 for the loss. For `zeros`, the curve is 1 - `zeros`.
    """

    twin: Training
    breaks: dict[str, Any]
    curve: str = "loss"
    layer: int | None = None

    def log_to(self, folder: Any) -> None:
        dataclasses.replace(self.twin, **self.breaks).log_to(folder)


def in_layer(twin: Training, curve: str, layer: int, *changes: Change) -> Fault:
    is_scanned = twin.model.endswith("norm")
    key = f"model/blocks/{curve}/{layer}" if is_scanned else f"model/{curve}"
    return Fault(twin, {"changes": changes}, key, layer)


def at_rate(twin: Training, rate: float) -> Fault:
    return Fault(twin, {"rate": lambda step: twin.rate(step) if step < FAULT_STEP else rate})


def spoilt(data: Data, spoil: Any, steps: range) -> dict[str, Any]:
    def batch(random: np.random.Generator, step: int) -> Batch:
        return spoil(*data(random, step)) if step in steps else data(random, step)

    return {"data": batch}


def warm_cosine(peak: float, warm_up: int, steps: int = STEPS) -> Any:
    return lambda step: peak * min(step / warm_up, (1 + np.cos(np.pi * step / steps)) / 2)


def at_zero(*paths: str) -> tuple[Change, ...]:
    return tuple(Change(path, gain=0, steps=range(1)) for path in paths)


def frozen(path: str, until: int) -> tuple[Change, ...]:
    return (Change("", rate=0, steps=range(until)), Change(path, steps=range(until)))


ONCE, FROM_THEN = range(FAULT_STEP, FAULT_STEP + 1), range(FAULT_STEP, 10 * STEPS)
PRE, RELU, TANH = map(Training, ["pre-norm", "relu", "tanh"])
POST = Training("post-norm", rate=lambda step: 2e-3 * min(step / 100, 1))  # it needs a warm-up
MOMENTUM = Training("relu", 102, adam=False, rate=lambda _: 0.01)
PRE_1, POST_1, RELU_1 = (dataclasses.replace(each, seed=101) for each in (PRE, POST, RELU))
code = functools.partial(passages, text=CODE)

FAULTS = {
    "a learning rate that is too high": at_rate(RELU, 0.1),
    "one bad batch": Fault(RELU, spoilt(clusters, lambda x, y: (100 * x, y), ONCE)),
    "a layer's norm gains": in_layer(
        PRE_1, "norm2/output/rms", 1, Change("norm2/scale", 1, gain=1.03)
    ),
    "growing attention logits": in_layer(
        PRE, "attention/logits/output/rms", 3, Change("qkv/kernel", 3, gain=1.02)
    ),
    "dying units": in_layer(PRE, "mlp/relu/output/zeros", 2, Change("up/bias", 2, shift=-0.05)),
    "a learning rate that is too high, in a transformer": at_rate(PRE_1, 1.0),
    "vanishing gradients": in_layer(
        TANH, "Dense_0/output_grad/rms", 3, Change("Dense_3/kernel", gain=0.9, rate=0)
    ),
    "a growing output": in_layer(PRE, "mlp/output/rms", 4, Change("mlp/out/kernel", 4, gain=1.04)),
    "dying units, with no residuals": in_layer(
        RELU_1,
        "Apply_4/output/zeros",
        4,
        Change("Dense_4", rate=0),
        Change("Dense_4/bias", shift=-1, rate=0),
    ),
    "weight decay that is too high in one layer": in_layer(
        POST, "attention/output/rms", 1, Change("attention/out", 1, gain=0.8, steps=FROM_THEN)
    ),
    "a learning rate that is too high in one layer": in_layer(
        PRE, "mlp/output/rms", 1, Change("mlp", 1, rate=100, steps=FROM_THEN)
    ),
    "growing attention logits, after the norm": in_layer(
        POST_1, "attention/logits/output/rms", 4, Change("qkv/kernel", 4, gain=1.025)
    ),
    "labels that no longer match": Fault(
        TANH, spoilt(clusters, lambda x, y: (x, np.roll(y, 1)), FROM_THEN)
    ),
    "a layer loaded at the wrong scale": in_layer(
        RELU, "Dense_2/output/rms", 2, Change("Dense_2", gain=10, steps=ONCE)
    ),
    "a shard of garbage": Fault(
        PRE_1, spoilt(passages, lambda x, y: (x, y * 37 % 128), range(FAULT_STEP, FAULT_STEP + 10))
    ),
    "an update of the wrong sign": at_rate(POST, -1e-3),
    "a slow drift": in_layer(
        Training("pre-norm", steps=1500, report_every=10),
        "attention/output/rms",
        0,
        Change("attention/out/kernel", 0, gain=1.008, steps=range(900, 1500)),
    ),
    "a layer that is wiped": in_layer(
        POST_1, "mlp/output/rms", 5, Change("mlp", 5, gain=0, rate=0, steps=FROM_THEN)
    ),
}

HEALTHY: dict[str, Training | Ppo] = {
    "a pre-norm transformer": PRE,
    "a post-norm transformer": POST,
    "another post-norm transformer": POST_1,
    "a ReLU perceptron": RELU,
    "a tanh perceptron": TANH,
    "momentum": MOMENTUM,
    "warm-up and decay": Training("pre-norm", 2, warm_cosine(1e-2, 100)),
    "a long warm-up": Training("post-norm", 3, warm_cosine(5e-3, 300), report_every=2),
    "warm-up and decay, in a perceptron": Training("relu", 104, warm_cosine(1e-2, 150)),
    "branches that start at zero": Training(
        "pre-norm", 5, warm_cosine(3e-3, 100), changes=at_zero("out/kernel"), report_every=2
    ),
    "a head that starts at zero": Training("tanh", 6, changes=at_zero("Dense_6"), report_every=1),
    "one branch that starts at zero": Training(
        "pre-norm", 107, warm_cosine(3e-3, 60), changes=(Change("out/", 3, 0, steps=range(1)),)
    ),
    "fine-tuning": Training("pre-norm", 8, lambda _: 5e-4, data=code, pretraining=400),
    "fine-tuning the head, then all": Training(
        "post-norm", 9, lambda _: 1e-3, data=code, changes=frozen("head", 200), pretraining=400
    ),
    "fine-tuning with a new head": Training(
        "relu", 110, warm_cosine(1e-3, 50), changes=at_zero("Dense_6"), pretraining=600
    ),
    "a restart": Training("pre-norm", 11, restart_at=350),
    "light steps that skip keys": Training("pre-norm", 12, tap_every=15),
    "a restart, with light steps": Training("tanh", 113, restart_at=300, tap_every=10),
    "PPO on CartPole": Ppo("CartPole-v1"),
    "PPO on Acrobot": Ppo("Acrobot-v1"),
    "PPO on Breakout": Ppo("Breakout-MinAtar", 100),
    "a report at every step": Training("pre-norm", 14, report_every=1),
    "batches of four": Training(
        "relu", 15, data=functools.partial(clusters, size=4), steps=2000, report_every=1
    ),
    "PPO on CartPole, slowly": Ppo("CartPole-v1", 101, 5e-4),
    "a loss that goes to zero": Training(
        "relu", 16, data=functools.partial(clusters, blur=0.4), steps=3000
    ),
    "warm restarts of the rate": Training(
        "tanh", 17, lambda step: 5e-3 * (1 + np.cos(np.pi * (step % 400) / 400)), steps=1600
    ),
    "a long run": Training("pre-norm", 118, warm_cosine(1e-2, 200, 3000), steps=3000),
    "a rate that drops twice": Training(
        "relu", 19, lambda step: 0.02 * 0.1 ** (step // 500), adam=False, steps=1500
    ),
    "a high but stable rate": Training("pre-norm", 20, warm_cosine(3e-2, 100)),
    "a report at every step, with momentum": dataclasses.replace(
        MOMENTUM, seed=121, report_every=1
    ),
    "PPO, with a value loss that grows": Ppo("CartPole-v1", 2, 1e-3, trace=1.0),
}


def is_held_out(name: str) -> bool:
    return list(FAULTS if name in FAULTS else HEALTHY).index(name) % 3 == 2
