"""The target: the model whose output is wanted."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from ddtree_jax.models.config import StackConfig
from ddtree_jax.models.layers import Block, Hidden, Layer, Path, RmsNorm, static
from ddtree_jax.models.linear import Linear
from ddtree_jax.models.mesh import DATA, constrain
from ddtree_jax.models.tokenizer import Tokenizer
from ddtree_jax.pallas import TreeMask

Cache = tuple[Any, ...]
"""An entry for each layer. Every array in it starts with `[rows, heads]`."""


class Pass(NamedTuple):
    """The result of running the target on some nodes.

    Attributes:
        outputs: Of each layer; the last has the final norm applied. Under `jit`, those that
            nobody uses cost nothing.
        pending: What each node would add to each layer's cache.
    """

    outputs: tuple[Float[Array, "rows nodes hidden"], ...]
    pending: tuple[Any, ...]

    def features(self, layers: tuple[int, ...]) -> Float[Array, "rows nodes layers hidden"]:
        return jnp.stack([self.outputs[layer] for layer in layers], axis=2)


class Target(struct.PyTreeNode):
    """A language model's weights, with what is needed to use them. `load_target` makes one.

    Attributes:
        head: None if tied to the embedding.
        tokenizer: None if the checkpoint has none; prompts are then token ids.
        stop_ids: From the generation config.
        attention: The implementation that its passes, and its drafter's, use.
    """

    embedding: Linear
    layers: tuple[Layer, ...]
    norm: RmsNorm
    head: Linear | None
    config: StackConfig = static()
    mesh: Mesh = static()
    name: str = static(default="")
    tokenizer: Tokenizer | None = static(default=None)
    stop_ids: tuple[int, ...] = static(default=())
    attention: str = static(default="xla")

    def __repr__(self) -> str:
        return f"Target({self.name!r}, {self.config.depth} layers, {self.dtype})"

    @property
    def dtype(self) -> jnp.dtype:
        return self.norm.weight.dtype

    @property
    def output_head(self) -> Linear:
        return self.head or self.embedding

    def embed(self, tokens: Int[Array, "rows *tokens"]) -> Float[Array, "rows *tokens hidden"]:
        rows = self.embedding.take(tokens.ravel()).matrix(self.dtype)
        return constrain(rows.reshape(*tokens.shape, -1), self.mesh, DATA)

    def logits(self, hidden: Float[Array, "rows *tokens hidden"]) -> Array:
        """In float32, with each row's whole vocabulary on one device."""
        return constrain(self.output_head.in_float32(hidden), self.mesh, DATA)

    def empty_cache(self, rows: int, capacity: int) -> Cache:
        return tuple(layer.mixer.empty_cache(rows, capacity, self.dtype) for layer in self.layers)

    def __call__(self, tokens: Int[Array, "rows nodes"], cache: Cache, mask: TreeMask) -> Pass:
        """One pass over one block for each row."""
        block = Block(mask, self.config.rope.at(mask.positions), self.attention)
        x: Hidden = self.embed(tokens[:, None])
        outputs, pending = [], []
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, added = layer(x, layer_cache, block)
            outputs.append(x[:, 0])
            pending.append(added)
        return Pass((*outputs[:-1], self.norm(outputs[-1])), tuple(pending))

    def commit(self, cache: Cache, passed: Pass, path: Path) -> Cache:
        """Keeps the nodes of `path`."""
        return tuple(
            _commit_layer(layer, layer_cache, pending, path)
            for layer, layer_cache, pending in zip(self.layers, cache, passed.pending, strict=True)
        )


@jax.jit
def _commit_layer(layer: Layer, cache: Any, pending: Any, path: Path) -> Any:
    return layer.mixer.commit(cache, pending, path)
