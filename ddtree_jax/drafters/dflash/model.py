"""The DFlash drafter (arXiv 2602.06036): one pass guesses a whole block of tokens."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.drafters.dflash import speculators, suspects
from ddtree_jax.drafters.dflash.config import DFlashConfig
from ddtree_jax.drafters.protocol import Anchors, Committed, Drafter, Suspect
from ddtree_jax.layers.attention import Attention, KeyValueCache, qwen3_layer
from ddtree_jax.layers.head import Head
from ddtree_jax.layers.layer import Block, Hidden, Layer
from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.ops.mesh import check_divides, replicate
from ddtree_jax.pallas.mask import TreeMask, pack_bits
from ddtree_jax.targets.target import Target

Caches = tuple[KeyValueCache, ...]
"""Each layer's keys and values of the target's features."""

_COMMANDS = """\
ddtree generate --target {target} --drafter DRAFTER "Hello"
python -m sglang.launch_server --model-path {target} --speculative-algorithm DFLASH \\
    --speculative-draft-model-path DRAFTER --speculative-num-draft-tokens {block}
vllm serve {target} --speculative-config \\
    '{{"method": "dflash", "model": "DRAFTER", "num_speculative_tokens": {drafts}}}'"""


class DFlash(Drafter):
    """
    Attributes:
        embedding, own_head: None where it borrows the target's, as z-lab's drafters do.
        offsets: With a reduced vocabulary, logit `i` is for the token `i + offsets[i]`.
        trial_mask_id: Stands in for the config's, so that one program can try many.
    """

    Config: ClassVar[type[DFlashConfig]] = DFlashConfig
    kind = "dflash"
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
        named = (raw.get("architectures") or [None])[0]
        return speculators.is_speculators(raw) or named == DFlashConfig.architecture

    @classmethod
    def declare(cls, config: DFlashConfig, scope: Scope, **more: Any) -> Self:
        stack, hidden, proposed = config.stack, config.hidden_size, config.draft_vocab_size
        check_divides(
            scope.mesh, {"drafter heads": stack.heads}, {"drafter KV heads": stack.kv_heads}
        )
        scope.skip("t2d", "verifier_")  # what speculators keeps only for training

        def layer(index: int) -> Layer:
            layer = qwen3_layer(scope / "layers" / index, stack, index, config.bias)
            windowless = cast(Attention, layer.mixer).replace(window=None)
            return layer.replace(mixer=windowless) if config.window_from_anchor else layer

        def table(name: str, rows: int) -> Linear | None:
            has_it = scope.stored_shape(f"{name}.weight") or rows != stack.vocab_size
            return Linear.declare(scope / name, rows, hidden, split=0) if has_it else None

        offsets = scope.tensor("d2t", proposed, fill=0, dtype=jnp.int32)
        return cls(
            fuse=Linear.declare(scope / "fc", hidden, len(config.feature_layers) * hidden),
            context_norm=RmsNorm.declare(scope / "hidden_norm", hidden, stack.norm_epsilon),
            layers=tuple(map(layer, range(stack.depth))),
            norm=RmsNorm.declare(scope / "norm", hidden, stack.norm_epsilon),
            embedding=table("embed_tokens", stack.vocab_size),
            own_head=table("lm_head", proposed),
            offsets=offsets if config.reduced else None,
            trial_mask_id=None,
            **more,
        )

    @property
    def _attentions(self) -> list[Attention]:
        return [cast(Attention, layer.mixer) for layer in self.layers]

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> Caches:
        return tuple(attention.empty_cache(rows, capacity, dtype) for attention in self._attentions)

    def commit(self, target: Target, cache: Caches, committed: Committed) -> Caches:
        """Every layer projects the same fused features, which skip its input norm."""
        positions = committed.positions[:, None]
        fused = self.context_norm(self.fuse(committed.features.reshape(*positions.shape, -1)))
        rotation = self.config.stack.rope.at(positions)
        return tuple(
            old.commit(attention.project(fused, rotation)[-1], committed.path)
            for attention, old in zip(self._attentions, cache, strict=True)
        )

    def __call__(
        self, target: Target, cache: Caches, anchors: Anchors
    ) -> Float[Array, "rows anchors slots hidden"]:
        """A block holds its root and then mask tokens. It sees the cache, and no other block."""
        config, end = self.config, anchors.position
        slots = jnp.arange(anchors.slots + 1 if all(config.causal) else config.block_size)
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
            mask, window = (
                TreeMask(anchors.text_start, end, positions, bits),
                config.stack.window(index),
            )
            if window and config.window_from_anchor:
                mask = mask.replace(start=jnp.maximum(mask.start, end - window))
            x, _ = apply(layer, x, own, Block(mask, rotations, target.attention))
        return self.norm(x[:, :, 1:])

    def with_block_size(self, block_size: int) -> Self:
        """Its slots see one another, so a shorter block is another computation."""
        shorter = super().with_block_size(block_size).depth + 1
        return self.replace(config=dataclasses.replace(self.config, block_size=shorter))

    def head(self, target: Target) -> Head:
        ids = None if self.offsets is None else self.offsets + jnp.arange(len(self.offsets))
        linear = self.own_head or target.output_head.linear
        return Head(linear, ids, self.config.logit_scale, self.config.logit_cap)

    def started(self, target: Target, counts: np.ndarray) -> Self:
        """A reduced vocabulary is the frequent tokens, with their rows of the target's head."""
        if self.own_head is None:
            return self
        ids = np.sort(np.argsort(-counts, kind="stable")[: self.own_head.outputs]).astype(np.int32)
        rows = target.output_head.linear.rows(jnp.asarray(ids), target.dtype)
        offsets = replicate(ids - np.arange(len(ids), dtype=np.int32), target.mesh)
        return self.replace(own_head=self.own_head.with_matrix(rows), offsets=offsets)

    def scale_features(self, scale: Float[Array, " inputs"]) -> Self:
        return self.replace(fuse=self.fuse.with_matrix(self.fuse.weight.matrix("float32") * scale))

    def tensors(self) -> dict[str, Any]:
        if self.offsets is None:
            return super().tensors()
        offsets = np.asarray(self.offsets, np.int64)
        proposed = np.isin(np.arange(self.config.vocab_size), offsets + np.arange(len(offsets)))
        return super().tensors() | {"d2t": offsets, "t2d": proposed}

    def model_card(self, target: str) -> tuple[str, str]:
        commands = _COMMANDS.format(target=target, block=self.depth + 1, drafts=self.depth)
        return (
            f"{len(self.layers)}-layer {type(self).__name__} drafter (arXiv 2602.06036)",
            commands,
        )

    def suspects(self, target: Target) -> list[Suspect]:
        def mended(config: DFlashConfig) -> DFlash:
            mask_id = jnp.int32(config.mask_id)
            shared = dataclasses.replace(config, mask_id=self.config.mask_id)
            return self.replace(config=shared, trial_mask_id=mask_id)

        changes = suspects.changes(target, self.config)
        return [Suspect(cause, cure, mended(config)) for cause, cure, config in changes]
