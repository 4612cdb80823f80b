"""A transformer for `language_model.py`, with a scan over layers and no logging code."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    vocabulary: int
    length: int  # tokens in a passage
    batch: int  # passages in a microbatch


# Both read bytes. GPT-2's has its whole vocabulary all the same, so that a step costs as much.
SIZES = {
    "small": Size(layers=12, width=128, heads=4, vocabulary=256, length=64, batch=16),
    "gpt2": Size(layers=12, width=768, heads=12, vocabulary=50_304, length=1024, batch=8),
}


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    start = nnx.initializers.normal(0.02)
    return nnx.Linear(
        inputs, outputs, use_bias=False, dtype=jnp.bfloat16, kernel_init=start, rngs=rngs
    )


def embedding(rows: int, width: int, rngs: nnx.Rngs) -> nnx.Embed:
    start = nnx.initializers.normal(0.02)
    return nnx.Embed(rows, width, dtype=jnp.bfloat16, embedding_init=start, rngs=rngs)


def normalized(x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32))


class Block(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        width, self.heads = size.width, size.heads
        self.qkv, self.mix = linear(width, 3 * width, rngs), linear(width, width, rngs)
        self.up, self.down = linear(width, 4 * width, rngs), linear(4 * width, width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        heads = self.qkv(normalized(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        attended = nnx.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        x += self.mix(attended.reshape(x.shape))
        return x + self.down(nnx.relu(self.up(normalized(x))))


class Transformer(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.tokens = embedding(size.vocabulary, size.width, rngs)
        self.places = embedding(size.length, size.width, rngs)
        keys = jax.random.split(rngs(), size.layers)
        self.blocks = nnx.vmap(lambda key: Block(size, nnx.Rngs(key)))(keys)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def layers(x: jax.Array, block: Block) -> jax.Array:
            return block(x)

        x = self.tokens(tokens) + self.places(jnp.arange(tokens.shape[1]))
        return self.tokens.attend(normalized(layers(x, self.blocks)))
