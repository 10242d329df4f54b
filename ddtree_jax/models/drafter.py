"""The DFlash drafter (arXiv 2602.06036): one pass guesses a whole block of tokens."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.errors import InputError
from ddtree_jax.models.drafter_config import DrafterConfig
from ddtree_jax.models.families.dense import qwen3_layer
from ddtree_jax.models.layers import Attention, Block, Hidden, Layer, Path, RmsNorm, static
from ddtree_jax.models.linear import Linear
from ddtree_jax.models.mesh import DATA, check_divides, constrain
from ddtree_jax.models.target import Target
from ddtree_jax.models.weights import Scope
from ddtree_jax.pallas import KeyValues, TreeMask, pack_bits

Context = tuple[KeyValues, ...]
"""Each layer's keys and values of the target's features."""


class Drafter(struct.PyTreeNode):
    """A drafter's own weights. It borrows the target's embedding and head."""

    fuse: Linear
    context_norm: RmsNorm
    layers: tuple[Layer, ...]
    norm: RmsNorm
    config: DrafterConfig = static()

    @classmethod
    def declare(cls, config: DrafterConfig, scope: Scope) -> "Drafter":
        stack = config.stack
        hidden = stack.hidden_size
        check_divides(scope.mesh, {"drafter heads": stack.heads}, stack.kv_heads)
        return cls(
            fuse=Linear.declare(scope / "fc", hidden, len(config.feature_layers) * hidden),
            context_norm=RmsNorm.declare(scope / "hidden_norm", hidden, stack.norm_epsilon),
            layers=tuple(
                qwen3_layer(scope / "layers" / index, stack, index, config.bias)
                for index in range(stack.depth)
            ),
            norm=RmsNorm.declare(scope / "norm", hidden, stack.norm_epsilon),
            config=config,
        )

    def __repr__(self) -> str:
        return f"Drafter({len(self.layers)} layers, block of {self.config.block_size})"

    def with_block_size(self, block_size: int) -> "Drafter":
        """The same drafter with a shorter block."""
        if not 2 <= block_size <= self.config.block_size:
            raise InputError(
                f"a block size of {block_size} does not suit this drafter; use 2 to "
                f"{self.config.block_size}, the size that it was trained with"
            )
        return self.replace(config=dataclasses.replace(self.config, block_size=block_size))

    @property
    def attentions(self) -> list[Attention]:
        return [cast(Attention, layer.mixer) for layer in self.layers]

    def empty_context(self, rows: int, capacity: int, dtype: DTypeLike) -> Context:
        return tuple(attention.empty_cache(rows, capacity, dtype) for attention in self.attentions)

    def encode(
        self,
        features: Float[Array, "rows *tokens layers hidden"],
        positions: Int[Array, "rows *tokens"],
    ) -> Context:
        """Every layer projects the same fused features, which skip its input norm."""
        fused = self.context_norm(self.fuse(features.reshape(*positions.shape, -1)))
        rotation = self.config.stack.rope.at(positions)
        return tuple(attention.keys_and_values(fused, rotation) for attention in self.attentions)

    def commit(
        self, context: Context, features: Float[Array, "rows nodes layers hidden"], path: Path
    ) -> Context:
        """Extends the context with the features of the nodes of `path`."""
        steps = jnp.broadcast_to(jnp.arange(path.nodes.shape[1]), path.nodes.shape)
        added = self.encode(path.gather(features)[:, None], (path.start[:, None] + steps)[:, None])
        return tuple(
            attention.commit(cache, new, path._replace(nodes=steps))
            for attention, cache, new in zip(self.attentions, context, added, strict=True)
        )

    def __call__(
        self,
        target: Target,
        context: Context,
        roots: Int[Array, "rows blocks"],
        anchors: Int[Array, "rows blocks"],
        starts: Int[Array, "rows blocks"],
        rematerialise: bool = False,
    ) -> Float[Array, "rows blocks slots hidden"]:
        """The final states of slots 1 and up, for one block at each anchor.

        A block holds its root, at position `anchor`, and then mask tokens. It sees the context
        from `start` up to but not including `anchor`, and no other block.
        """
        config = self.config
        slots = jnp.arange(config.block_size)
        positions = anchors[..., None] + slots
        rotation = config.stack.rope.at(positions)
        tokens = jnp.where(slots == 0, roots[..., None], config.mask_id)
        x: Hidden = (target.embed(tokens) * config.embedding_scale).astype(self.norm.weight.dtype)
        apply = jax.checkpoint(Layer.__call__) if rematerialise else Layer.__call__
        for layer, cache, causal in zip(self.layers, context, config.causal, strict=True):
            bits = pack_bits((slots[:, None] >= slots) | (not causal))
            bits = jnp.broadcast_to(bits, (*anchors.shape, *bits.shape))
            mask = TreeMask(starts, anchors, positions, bits)
            x, _ = apply(layer, x, cache, Block(mask, rotation, target.attention))
        return self.norm(x[:, :, 1:])

    def logits(self, target: Target, hidden: Float[Array, "rows *tokens hidden"]) -> Array:
        return self.calibrate(constrain(target.output_head.in_float32(hidden), target.mesh, DATA))

    def calibrate(self, logits: Array) -> Array:
        """Applies the config's multiplier and cap to the head's output."""
        logits, cap = logits * self.config.logit_scale, self.config.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)
