"""GPT-2 in flax linen, and its weights from Hugging Face. There is no logging code here."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

# The settings of a checkpoint's config that this model takes for granted.
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "n_inner": None,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Config(NamedTuple):
    n_layer: int
    n_embd: int
    n_head: int
    n_positions: int
    vocab_size: int
    layer_norm_epsilon: float


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        heads = nn.Dense(3 * self.config.n_embd, name="c_attn")(x)
        heads = heads.reshape(*x.shape[:2], 3, self.config.n_head, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        return nn.Dense(self.config.n_embd, name="c_proj")(attended.reshape(x.shape))


class Mlp(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        units = nn.gelu(nn.Dense(4 * self.config.n_embd, name="c_fc")(x))
        return nn.Dense(self.config.n_embd, name="c_proj")(units)


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
        epsilon = self.config.layer_norm_epsilon
        x += Attention(self.config, name="attn")(nn.LayerNorm(epsilon, name="ln_1")(x))
        x += Mlp(self.config, name="mlp")(nn.LayerNorm(epsilon, name="ln_2")(x))
        return x, None


class Gpt2(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        config = self.config
        words = nn.Embed(config.vocab_size, config.n_embd, name="wte")
        places = nn.Embed(config.n_positions, config.n_embd, name="wpe")
        blocks = nn.scan(
            Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=config.n_layer
        )
        x, _ = blocks(config, name="h")(words(tokens) + places(jnp.arange(tokens.shape[1])))
        return words.attend(nn.LayerNorm(config.layer_norm_epsilon, name="ln_f")(x))


def load(name: str) -> tuple[Gpt2, dict[str, Any], Tokenizer]:
    """The model, parameters and tokenizer of a checkpoint on Hugging Face, or in a folder."""

    def file(file_name: str) -> str:
        return f"{name}/{file_name}" if Path(name).is_dir() else hf_hub_download(name, file_name)

    given = json.loads(Path(file("config.json")).read_text("utf-8"))
    for setting, value in ASSUMED.items():
        if given.get(setting, value) != value:
            raise SystemExit(f"{name} has {setting}={given[setting]!r}, where GPT-2 has {value!r}.")
    config = Config(*(given[field] for field in Config._fields))
    params = _stacked(load_file(file("model.safetensors")), config.n_layer)
    return Gpt2(config), params, Tokenizer.from_file(file("tokenizer.json"))


def _stacked(weights: dict[str, np.ndarray], layers: int) -> dict[str, Any]:
    """The checkpoint's arrays under linen's names, with the layers of each on one axis."""
    weights = {name.removeprefix("transformer."): array for name, array in weights.items()}

    def of(module: str, name: str) -> jax.Array:
        if not module.startswith("h."):
            return jnp.asarray(weights[f"{module}.{name}"], jnp.float32)
        each = [weights[f"h.{n}.{module.removeprefix('h.')}.{name}"] for n in range(layers)]
        return jnp.asarray(np.stack(each), jnp.float32)

    params = {f"{module}.embedding": of(module, "weight") for module in ("wte", "wpe")}
    norms = dict.fromkeys(["h.ln_1", "h.ln_2", "ln_f"], "scale")
    dense = dict.fromkeys(
        ["h.attn.c_attn", "h.attn.c_proj", "h.mlp.c_fc", "h.mlp.c_proj"], "kernel"
    )
    for module, name in (norms | dense).items():
        params |= {f"{module}.{name}": of(module, "weight"), f"{module}.bias": of(module, "bias")}
    return {"params": unflatten_dict(params, sep=".")}
