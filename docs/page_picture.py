"""Renews images/page.png, the screenshot of `to_html`: python docs/page_picture.py

It trains a small transformer on Python source, with a fault that is planted in one layer. It needs
optax, playwright and chromium.
"""

import argparse
import io
import shutil
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
from PIL import Image
from playwright.sync_api import sync_playwright

import jaxmetrics as jm

LAYERS, WIDTH, BATCH, LENGTH, STEPS = 24, 32, 8, 32, 800
FAULTY_LAYER, FAULT_FROM, GROWTH = 17, 400, 1.012


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(WIDTH, name="down")(nn.relu(nn.Dense(4 * WIDTH, name="up")(x)))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, None]:
        x += nn.MultiHeadAttention(2, name="attention")(nn.RMSNorm()(x), mask=mask)
        return x + Mlp(name="mlp")(nn.RMSNorm()(x)), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(256, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(np.arange(LENGTH))
        stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        blocks = nn.scan(Block, in_axes=nn.broadcast, length=LAYERS, **stacked)
        x, _ = blocks(name="blocks")(x, nn.make_causal_mask(tokens))
        return nn.Dense(256)(nn.RMSNorm()(x))


def train(folder: Path) -> None:
    text = np.frombuffer(" ".join(Path(argparse.__file__).read_text().split()).encode(), np.uint8)
    model, optimizer = Transformer(), optax.adam(optax.warmup_constant_schedule(0, 2e-3, 50))
    apply = jm.instrument(model.apply, include=["blocks", "blocks/mlp", "blocks/attention"])

    def loss(params: dict, tokens: jax.Array) -> jax.Array:
        logits = apply(params, tokens[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return jm.tap("loss", losses).mean()

    @jax.jit
    @jm.collect
    def step(params: dict, state: optax.OptState, tokens: jax.Array, growth: float) -> tuple:
        updates, state = optimizer.update(jax.grad(loss)(params, tokens), state)
        params = optax.apply_updates(params, updates)
        down = params["params"]["blocks"]["mlp"]["down"]
        down["kernel"] = down["kernel"].at[FAULTY_LAYER].multiply(growth)  # decay of the wrong sign
        return params, state

    random, metrics = np.random.default_rng(0), jm.Metrics()
    params = jax.jit(model.init)(jax.random.key(0), np.zeros((BATCH, LENGTH), np.int32))
    state = optimizer.init(params)
    with jm.Reporter([jm.writers.Jsonl(folder)]) as reporter:
        for number in range(1, STEPS + 1):
            starts = random.integers(len(text) - LENGTH, size=(BATCH, 1))
            tokens = text[starts + np.arange(LENGTH + 1)].astype(np.int32)
            growth = GROWTH if number > FAULT_FROM else 1.0
            (params, state), metrics = step(metrics, params, state, tokens, growth)
            if number % 10 == 0:
                metrics = reporter.report(metrics, number)


def photograph(folder: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        size = {"width": 1240, "height": 1000}
        page = browser.new_page(viewport=size, device_scale_factor=1.5, offline=True)
        page.set_content(jm.to_html(folder))
        page.locator(".plot").nth(5).locator(".cartesianlayer").wait_for(state="attached")
        last = page.locator("figure").nth(5).bounding_box()
        clip = {"x": 0, "y": 0, "width": size["width"], "height": last["y"] + last["height"] + 8}
        screenshot = Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("RGB")
    small = screenshot.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=50)
    small.save(Path(__file__).parent / "images/page.png", optimize=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        train(Path(root, "transformer"))
        photograph(Path(root, "transformer"))
