"""The DFlash drafter (arXiv 2602.06036): one pass guesses a whole block of tokens."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.errors import InputError
from ddtree_jax.models.dflash2 import CandidateSelector, Convolution
from ddtree_jax.models.drafter_config import DrafterConfig
from ddtree_jax.models.families.dense import qwen3_layer
from ddtree_jax.models.layers import Attention, Block, Hidden, Layer, Path, RmsNorm, static
from ddtree_jax.models.linear import Linear
from ddtree_jax.models.mesh import check_divides, replicate
from ddtree_jax.models.quantisation import Packed
from ddtree_jax.models.target import Target
from ddtree_jax.models.weights import Scope
from ddtree_jax.pallas import KeyValues, TreeMask, pack_bits

Context = tuple[KeyValues, ...]
"""Each layer's keys and values of the target's features."""


class Drafter(struct.PyTreeNode):
    """A drafter's own weights.

    Attributes:
        selector: Only in DFlash2.
        embedding, head: None where it borrows the target's, as z-lab's drafters do.
        offsets: With a reduced vocabulary, logit `i` is for the token `i + offsets[i]`.
    """

    fuse: Linear
    context_norm: RmsNorm
    layers: tuple[Layer, ...]
    norm: RmsNorm
    selector: CandidateSelector | None
    embedding: Linear | None
    head: Linear | None
    offsets: Int[Array, " draft_vocab"] | None
    config: DrafterConfig = static()

    @classmethod
    def declare(cls, config: DrafterConfig, scope: Scope, own: Collection[str] = ()) -> "Drafter":
        """`own` may name `embed_tokens` and `lm_head`, if it has its own."""
        stack, extra = config.stack, config.dflash2
        hidden, proposed = stack.hidden_size, config.draft_vocab_size
        check_divides(
            scope.mesh, {"drafter heads": stack.heads}, {"drafter KV heads": stack.kv_heads}
        )

        def layer(at: Scope, index: int) -> Layer:
            layer = qwen3_layer(at, stack, index, config.bias)
            if config.window_from_anchor:
                layer = layer.replace(mixer=cast(Attention, layer.mixer).replace(window=None))
            if extra is None:
                return layer
            around_mixer, around_mlp = (
                Convolution.declare(
                    at / name, hidden, extra.conv_kernel_size, extra.conv_group_size
                )
                for name in ("attention_conv", "mlp_conv")
            )
            return layer.replace(around_mixer=around_mixer, around_mlp=around_mlp)

        def table(name: str, rows: int) -> Linear | None:
            has_it = name in own or rows != stack.vocab_size
            return Linear.declare(scope / name, rows, hidden, split=0) if has_it else None

        selector = None
        if extra:
            sizes = (stack.vocab_size, hidden, extra.selector_rank, extra.selector_top_k)
            selector = CandidateSelector.declare(scope / "candidate_selector", *sizes)
        return cls(
            fuse=Linear.declare(scope / "fc", hidden, len(config.feature_layers) * hidden),
            context_norm=RmsNorm.declare(scope / "hidden_norm", hidden, stack.norm_epsilon),
            layers=tuple(layer(scope / "layers" / index, index) for index in range(stack.depth)),
            norm=RmsNorm.declare(scope / "norm", hidden, stack.norm_epsilon),
            selector=selector,
            embedding=table("embed_tokens", stack.vocab_size),
            head=table("lm_head", proposed),
            offsets=scope.tensor("d2t", proposed, fill=0, dtype=jnp.int32)
            if config.reduced
            else None,
            config=config,
        )

    @property
    def vocabulary(self) -> Int[Array, " draft_vocab"] | None:
        """The target's id for each logit, if not all tokens have one."""
        return None if self.offsets is None else self.offsets + jnp.arange(len(self.offsets))

    def astype(self, dtype: DTypeLike) -> "Drafter":
        converted: Drafter = jax.tree.map(lambda x: x.astype(dtype), self.replace(offsets=None))
        return converted.replace(offsets=self.offsets)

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

    def restricted(self, target: Target, tokens: Sequence[int] | np.ndarray) -> "Drafter":
        """The same drafter, proposing only `tokens`, through those rows of the target's head."""
        ids = np.asarray(tokens, np.int32)
        head = target.output_head.take(jnp.asarray(ids))
        if isinstance(head.weight, Packed):  # A drafter's format has no quantised weights.
            head = head.replace(weight=head.matrix(target.dtype))
        offsets = replicate(ids - np.arange(len(ids), dtype=np.int32), target.mesh)
        return self.replace(head=head, offsets=offsets)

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
            attention.commit(cache, new, path.replace(nodes=steps))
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
        embedded = target.replace(embedding=self.embedding or target.embedding).embed(tokens)
        x: Hidden = (embedded * config.embedding_scale).astype(self.norm.weight.dtype)
        apply = jax.checkpoint(Layer.__call__) if rematerialise else Layer.__call__
        for index, (layer, cache) in enumerate(zip(self.layers, context, strict=True)):
            bits = pack_bits((slots[:, None] >= slots) | (not config.causal[index]))
            bits = jnp.broadcast_to(bits, (*anchors.shape, *bits.shape))
            mask, window = TreeMask(starts, anchors, positions, bits), config.stack.window(index)
            if window and config.window_from_anchor:
                mask = mask.replace(start=jnp.maximum(starts, anchors - window))
            x, _ = apply(layer, x, cache, Block(mask, rotation, target.attention))
        return self.norm(x[:, :, 1:])

    def logits(self, target: Target, hidden: Float[Array, "rows *tokens hidden"]) -> Array:
        return self.calibrate(target.replace(head=self.head or target.head).logits(hidden))

    def calibrate(self, logits: Array) -> Array:
        """Applies the config's multiplier and cap to the head's output."""
        logits, cap = logits * self.config.logit_scale, self.config.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)
