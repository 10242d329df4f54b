"""The caches of a target's layers, which commit an accepted path together with others like them."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from ddtree_jax.layers.cache import AcceptedPath, Cache, PerRow, Positional, with_length
from ddtree_jax.ops import append
from ddtree_jax.ops.mesh import DATA, MODEL, constrain


class LayerCache(Cache):
    def commit(self, pending: Any, path: AcceptedPath) -> Self:
        """Adds the nodes of `path`. `pending` is what a pass gave for all nodes."""
        raise NotImplementedError

    @classmethod
    def commit_group(
        cls,
        caches: Sequence[Self],
        pending: Sequence[Any],
        path: AcceptedPath,
        mesh: Mesh,
        attention: str,
    ) -> list[Self]:
        """Each one's `commit`, for caches of one kind and shape."""
        return [_commit(*pair, path) for pair in zip(caches, pending, strict=True)]


# Under `jit`, caches of one kind are traced and lowered once, not once each.
@jax.jit
def _commit(cache: Any, pending: Any, path: AcceptedPath) -> Any:
    return cache.commit(pending, path)


def commit_layers(
    caches: Sequence[LayerCache],
    pending: Sequence[Any],
    path: AcceptedPath,
    mesh: Mesh,
    attention: str,
) -> tuple[LayerCache, ...]:
    groups: dict[Any, list[int]] = {}
    for layer, cache in enumerate(caches):
        arrays, kind = jax.tree.flatten(cache)
        groups.setdefault((kind, *(x.shape for x in arrays)), []).append(layer)
    done: dict[int, LayerCache] = {}
    for layers in groups.values():
        old, new = [caches[layer] for layer in layers], [pending[layer] for layer in layers]
        done.update(zip(layers, old[0].commit_group(old, new, path, mesh, attention), strict=True))
    return tuple(done[layer] for layer in range(len(caches)))


class ByHead(LayerCache, Positional):
    """Arrays of `[rows, kv_heads, capacity, width]`, which attention reads where they lie.

    A pass gives as many, in the same order, of `[rows, kv_heads, blocks, nodes, width]`. The slots
    past a row's length hold zeros, so a weight of 0 is enough to hide one.
    """

    @property
    def capacity(self) -> int:
        capacity: int = jax.tree.leaves(self)[0].shape[2]
        return capacity

    @property
    def is_ring(self) -> bool:
        """As in `TreeMask.ring`."""
        return False

    def commit(self, pending: Any, path: AcceptedPath) -> Self:
        pairs = zip(jax.tree.leaves(self), _on_path(pending, path), strict=True)
        written = [path.write(old, new, axis=2, ring=self.is_ring) for old, new in pairs]
        committed: Self = jax.tree.unflatten(jax.tree.structure(self), written)
        return committed

    @classmethod
    def commit_group(
        cls,
        caches: Sequence[Self],
        pending: Sequence[Any],
        path: AcceptedPath,
        mesh: Mesh,
        attention: str,
    ) -> list[Self]:
        """In one launch, where a GPU kernel can serve them."""
        arrays, structure = jax.tree.flatten(list(caches))
        if not append.kernel_serves(mesh, attention, arrays):
            return super().commit_group(caches, pending, path, mesh, attention)
        new = jnp.stack(_on_path(pending, path)).astype(arrays[0].dtype)
        written = append.append(arrays, new, path.start, path.count, ring=caches[0].is_ring)
        return list(jax.tree.unflatten(structure, written))

    def keep_prefix(self, length: PerRow) -> Self:
        is_kept = jnp.arange(self.capacity)[:, None] < length[:, None, None, None]
        kept: Self = jax.tree.map(lambda x: jnp.where(is_kept, x, 0), self)
        return kept

    def resize(self, capacity: int) -> Self:
        resized: Self = jax.tree.map(lambda x: with_length(x, capacity, axis=2), self)
        return resized

    def place(self, mesh: Mesh) -> Self:
        placed: Self = jax.tree.map(lambda x: constrain(x, mesh, DATA, MODEL), self)
        return placed


def _on_path(pending: Any, path: AcceptedPath) -> list[Array]:
    return [path.gather(x[:, :, 0], axis=2) for x in jax.tree.leaves(pending)]
