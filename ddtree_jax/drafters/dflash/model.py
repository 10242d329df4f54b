"""The DFlash drafter (arXiv 2602.06036), which drafts a whole block in one forward pass."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.drafters import tables
from ddtree_jax.drafters.dflash import suspects
from ddtree_jax.drafters.dflash.config import DFlashConfig
from ddtree_jax.drafters.dflash.formats import kind_in
from ddtree_jax.drafters.protocol import Anchors, Committed, Drafter, Suspect
from ddtree_jax.layers.attention import Attention, KeyValueCache
from ddtree_jax.layers.head import Head
from ddtree_jax.layers.kv_cache import commit_layers
from ddtree_jax.layers.layer import Block, Hidden, Layer, Mlp
from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.padding import skipping_padding
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.ops.attention.mask import TreeMask, pack_bits
from ddtree_jax.ops.mesh import check_divides
from ddtree_jax.targets.target import Target

Caches = tuple[KeyValueCache, ...]
"""The drafter's KV cache: each layer's keys and values of the target's features."""


class DFlash(Drafter):
    """A few Qwen3 layers that attend to the target's features and fill in a block of masks.

    Attributes:
        embedding, own_head: None where the drafter uses the target's, as z-lab's drafters do.
        offsets: With a reduced vocabulary, logit `i` is for the token `i + offsets[i]`.
        trial_mask_id: Overrides the config's mask token with an array, so that one compiled program
            can try many.
    """

    Config: ClassVar[type[DFlashConfig]] = DFlashConfig
    kind = "dflash"
    paper: ClassVar[str] = "2602.06036"
    frozen = ("embedding", "own_head", "offsets")

    fuse: Linear
    context_norm: RmsNorm
    layers: tuple[Layer, ...]
    norm: RmsNorm
    embedding: Linear | None
    own_head: Linear | None
    offsets: Int[Array, " draft_vocab"] | None
    trial_mask_id: Int[Array, ""] | None

    @classmethod
    def recognises(cls, raw: Mapping[str, Any]) -> bool:
        return kind_in(raw) == cls.Config.name

    @classmethod
    def declare(cls, config: DFlashConfig, scope: Scope, **more: Any) -> Self:
        stack, hidden, proposed = config.stack, config.hidden_size, config.draft_vocab_size
        check_divides(
            scope.mesh, {"drafter heads": stack.heads}, {"drafter KV heads": stack.kv_heads}
        )

        def layer(index: int) -> Layer:
            at = scope / "layers" / index
            attention = cls.declare_attention(config, at / "self_attn", index)
            return Layer.declare(
                at, stack, attention, Mlp.declare(at / "mlp", hidden, stack.mlp_size)
            )

        return cls(
            fuse=Linear.declare(scope / "fc", hidden, len(config.layer_ids) * hidden),
            context_norm=RmsNorm.declare(scope / "hidden_norm", hidden, stack.norm_epsilon),
            layers=tuple(map(layer, range(stack.depth))),
            norm=RmsNorm.declare(scope / "norm", hidden, stack.norm_epsilon),
            **tables.declare_tables(scope, stack.vocab_size, proposed, hidden),
            trial_mask_id=None,
            **more,
        )

    @classmethod
    def declare_attention(cls, config: DFlashConfig, scope: Scope, index: int) -> Attention:
        """Declares the attention of one layer, which a variant may replace."""
        biases = {"input_bias": config.bias, "output_bias": config.bias}
        attention = Attention.declare(scope, config.stack, index, head_norms=True, **biases)
        return attention.replace(window=None) if config.window_from_anchor else attention

    @property
    def _attentions(self) -> list[Attention]:
        return [cast(Attention, layer.mixer) for layer in self.layers]

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> Caches:
        return tuple(attention.empty_cache(rows, capacity, dtype) for attention in self._attentions)

    def commit(self, target: Target, cache: Caches, committed: Committed) -> Caches:
        """Adds the keys and values of the committed tokens' features to the KV cache.

        Every layer projects the same fused features, without applying its input norm.
        """
        flat, model = committed.flat, skipping_padding(self, committed.flat)
        tokens, positions, features = (
            flat.pack(x) if flat else x
            for x in (committed.tokens, committed.positions, committed.features)
        )
        if self.config.reads_embedding:
            embedded = target.embed(tokens).astype(features.dtype)
            features = jnp.concatenate([embedded[:, :, None], features], axis=2)
        fused, norm = model.fuse(features.reshape(*tokens.shape, -1)[:, None]), self.context_norm
        rotation = self.config.stack.rope.at(positions[:, None])
        pending = [attention.project(fused, rotation, norm)[-1] for attention in model._attentions]
        path, attention = committed.path.replace(flat=flat), target.attention if flat else "xla"
        return cast(Caches, commit_layers(cache, pending, path, target.mesh, attention))

    def __call__(
        self, target: Target, cache: Caches, anchors: Anchors
    ) -> Float[Array, "rows anchors slots hidden"]:
        """The final hidden states of each anchor's block.

        A block holds its root and then mask tokens. It attends to the KV cache and to itself, and
        to no other block.
        """
        config, end = self.config, anchors.position
        first = 0 if config.shifted else 1  # the first slot that gives a draft
        slots = np.arange(first + anchors.slots if all(config.causal) else config.slots)
        positions = end[..., None] + slots
        rotations = {
            attention.rope: config.stack.rope.at(positions) for attention in self._attentions
        }
        mask_id = config.mask_id if self.trial_mask_id is None else self.trial_mask_id
        tokens = jnp.where(slots == 0, anchors.root[..., None], mask_id)
        embedded = target.replace(embedding=self.embedding or target.embedding).embed(tokens)
        x: Hidden = (embedded * config.embedding_scale).astype(self.norm.weight.dtype)
        apply = jax.checkpoint(Layer.__call__) if self.rematerialise else Layer.__call__
        for index, (layer, own) in enumerate(zip(self.layers, cache, strict=True)):
            bits = pack_bits((slots[:, None] >= slots) | (not config.causal[index]))
            bits = jnp.broadcast_to(bits, (*end.shape, *bits.shape))
            mask = TreeMask(anchors.text_start, end, positions, bits)
            window = config.stack.window(index)
            if window and config.window_from_anchor:
                mask = mask.replace(start=jnp.maximum(mask.start, end - window))
            with jax.named_scope(f"layer_{index}"):
                x, _ = apply(layer, x, own, Block(mask, rotations, target.attention))
        return self.norm(x[:, :, first:])

    def with_block_size(self, block_size: int) -> Self:
        """The same drafter with a shorter block, which is set in its config.

        The slots attend to one another, so a shorter block is a different computation, and not a
        prefix of a longer one.
        """
        shorter = super().with_block_size(block_size).depth + 1
        return self.replace(config=dataclasses.replace(self.config, block_size=shorter))

    def head(self, target: Target) -> Head:
        ids = tables.token_ids(self.offsets)
        linear = self.own_head or target.output_head.linear
        return Head(linear, ids, self.config.logit_scale, self.config.logit_cap)

    def started(self, target: Target, counts: np.ndarray) -> Self:
        drafter = self.replace(**tables.frequent_rows(target, self.own_head, counts))
        return drafter.replace(norm=tables.near_chance(self.norm, drafter.head(target)))

    def scale_features(self, scale: Float[Array, " inputs"]) -> Self:
        if self.config.reads_embedding:
            scale = jnp.pad(scale, (self.config.hidden_size, 0), constant_values=1)
        return self.replace(fuse=self.fuse.with_matrix(self.fuse.weight.matrix("float32") * scale))

    def tensors(self) -> dict[str, Any]:
        return super().tensors() | tables.stored_maps(self.offsets, self.config.vocab_size)

    def model_card(self, target: str) -> tuple[str, str]:
        summary = f"{len(self.layers)}-layer {type(self).__name__} drafter (arXiv {self.paper})"
        return summary, super().model_card(target)[1]

    def suspects(self, target: Target) -> list[Suspect]:
        def mended(config: DFlashConfig) -> DFlash:
            mask_id = jnp.int32(config.mask_id)
            shared = dataclasses.replace(config, mask_id=self.config.mask_id)
            return self.replace(config=shared, trial_mask_id=mask_id)

        changes = suspects.changes(target, self.config)
        return [Suspect(cause, cure, mended(config)) for cause, cure, config in changes]
