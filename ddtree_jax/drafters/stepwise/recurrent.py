"""What EAGLE-3 and MTP heads share: a state and the next token give the next state.

Position `t` of the KV cache pairs the target's features at `t` with the token at `t + 1`. While
drafting, the drafter's own state takes the place of the features.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.drafters.protocol import Anchors, Committed, Prediction
from ddtree_jax.drafters.stepwise.beam import Search, Step, Stepwise, pick
from ddtree_jax.layers.cache import ByPosition
from ddtree_jax.layers.layer import Block, Hidden, Layer
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.ops.attention.mask import TreeMask, pack_bits
from ddtree_jax.ops.backend import backend_for
from ddtree_jax.targets.target import Target
from ddtree_jax.tree.draft import Candidates


class Caches(NamedTuple):
    """The KV cache of each layer, and the drafter's output state at each position."""

    layers: tuple[Any, ...]
    states: ByPosition


def default_search(mesh: Mesh) -> Search:
    """EAGLE-2's search on an accelerator, and a smaller one on a CPU.

    On a CPU every node costs time, and the trees that are verified are small.
    """
    return Search(10, 60) if backend_for(mesh).has_free_tokens else Search(3, 12)


class Recurrent(Stepwise):
    """The base class of EAGLE-3 and MTP. A subclass defines `fused` and `paired`."""

    layers: tuple[Layer, ...]
    norm: RmsNorm

    def fused(self, features: Float[Array, "*tokens layers hidden"]) -> Array:
        """The target's features, combined into one of the drafter's states."""
        raise NotImplementedError

    def paired(self, target: Target, states: Hidden, tokens: Array) -> tuple[Hidden, Hidden]:
        """The normalised input of the first layer's attention, and its residual."""
        raise NotImplementedError

    @property
    def feeds_back_normed(self) -> bool:
        return True

    def for_the_head(self, states: Array) -> Array:
        return states if self.feeds_back_normed else self.norm(states)

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> Caches:
        layers = tuple(layer.mixer.empty_cache(rows, capacity, dtype) for layer in self.layers)
        return Caches(layers, ByPosition.empty(rows, capacity, len(self.norm.weight), dtype=dtype))

    def _forward(
        self,
        target: Target,
        cache: Caches,
        states: Hidden,
        tokens: Int[Array, "rows blocks nodes"],
        mask: TreeMask,
        wanted: Callable[[Hidden], Array],
    ) -> tuple[Array, list[Any]]:
        """One forward pass: the `wanted` nodes' next states, and each layer's new KV entries."""
        block, pending = Block.of(mask, self.layers, target.attention), []
        inner, x = self.paired(target, states, jnp.maximum(tokens, 0))
        for index, (layer, own) in enumerate(zip(self.layers, cache.layers, strict=True)):
            inputs, norm = (x, layer.mixer_norm) if index else (inner, None)
            x, added = layer.mixer(inputs, own, block, norm, x)
            x = wanted(x) if index == len(self.layers) - 1 else x
            x = layer.mlp(x, layer.mlp_norm, x)
            pending.append(added)
        return self.norm(x) if self.feeds_back_normed else x, pending

    def commit(self, target: Target, cache: Caches, committed: Committed) -> Caches:
        starts, positions = committed.text_start, committed.positions
        # The barrier hides that the cache is empty, or XLA would spend seconds of compilation on
        # attending to it.
        end, cache = jax.lax.optimization_barrier((committed.start[:, None], cache))
        visible = (positions[..., None] >= positions[:, None]) & (
            positions[:, None] >= starts[..., None]
        )
        mask = TreeMask(starts[:, :1], end, positions[:, None], pack_bits(visible)[:, None])
        inputs = (self.fused(committed.features)[:, None], committed.following[:, None])
        states, pending = self._forward(target, cache, *inputs, mask, lambda x: x)
        pairs = zip(cache.layers, pending, strict=True)
        path = committed.path.after(states[:, 0, -1])
        layers = tuple(own.commit(added, path) for own, added in pairs)
        return Caches(layers, cache.states.commit(states[:, 0], path))

    def root_state(self, target: Target, cache: Caches, anchors: Anchors) -> Array:
        return cache.states.at(anchors.position - 1)

    def advance(self, target: Target, cache: Caches, anchors: Anchors, step: Step) -> Array:
        inputs = (pick(step.states, step.parent)[:, None], step.tokens[:, None])
        mask = step.mask(anchors.text_start, anchors.position)
        newest = self._forward(
            target, cache, *inputs, mask, lambda x: pick(x[:, 0], step.newest)[:, None]
        )
        return newest[0][:, 0]

    def guess(self, target: Target, cache: Caches, anchors: Anchors, states: Array) -> Candidates:
        return super().guess(target, cache, anchors, self.for_the_head(states))

    def predict(
        self,
        target: Target,
        cache: Caches,
        anchors: Anchors,
        path: Int[Array, "rows anchors slots_plus_1"],
    ) -> Prediction:
        """EAGLE-3's training-time test, which unrolls its own states along the true tokens."""

        def one_more(drafter: Recurrent, states: Hidden) -> Hidden:
            nodes, end = jnp.arange(states.shape[2]), anchors.position
            bits = pack_bits(nodes[:, None] >= nodes)
            bits = jnp.broadcast_to(bits, (*end.shape, *bits.shape))
            mask = TreeMask(anchors.text_start, end, end[..., None] + nodes, bits)
            tokens = path[..., 1 : len(nodes) + 1]
            last, _ = drafter._forward(target, cache, states, tokens, mask, lambda x: x[:, :, -1:])
            return jnp.concatenate([states, last], axis=2)

        states = self.root_state(target, cache, anchors)[:, :, None]
        for _ in range(anchors.slots - 1):
            states = (jax.checkpoint(one_more) if self.rematerialise else one_more)(self, states)
        return Prediction(self.for_the_head(states), self.head(target))
