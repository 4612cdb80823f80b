"""A small transformer over bytes, for `language_model.py`. It logs from inside its layers."""

import jax
import jax.numpy as jnp
from flax import nnx

import jaxmetrics as jm

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS = 256, 64, 128, 4, 2
LAYER_NAMES = tuple(f"layer{number}" for number in range(LAYERS))
BY_LAYER = jm.By("layer", jm.Mean(), LAYER_NAMES)


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)


def normalized(x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32))


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.qkv, self.mix = linear(WIDTH, 3 * WIDTH, rngs), linear(WIDTH, WIDTH, rngs)
        self.up, self.down = linear(WIDTH, 4 * WIDTH, rngs), linear(4 * WIDTH, WIDTH, rngs)

    def __call__(self, x: jax.Array, number: jax.Array) -> jax.Array:
        heads = self.qkv(normalized(x)).reshape(*x.shape[:2], 3, HEADS, -1)
        attended = nnx.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        x += self.mix(attended.reshape(x.shape))
        units = nnx.relu(self.up(normalized(x)))
        x += self.down(units)

        squares = jnp.square(x.astype(jnp.float32))
        jm.tap("mean_square", {"layer": number, "value": squares}, BY_LAYER)
        jm.tap("dead_units", {"layer": number, "value": units.max(axis=(0, 1)) == 0}, BY_LAYER)
        return x


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.bytes = nnx.Embed(VOCABULARY, WIDTH, dtype=jnp.bfloat16, rngs=rngs)
        self.places = nnx.Embed(LENGTH, WIDTH, dtype=jnp.bfloat16, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), LAYERS))
        self.head = linear(WIDTH, VOCABULARY, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
        @nnx.remat
        def layers(x: jax.Array, block: Block, number: jax.Array) -> jax.Array:
            return block(x, number)

        x = self.bytes(tokens) + self.places(jnp.arange(LENGTH))
        return self.head(normalized(layers(x, self.blocks, jnp.arange(LAYERS))))
