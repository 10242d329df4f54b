"""Grouped-query attention with RoPE, and its KV cache."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ddtree_jax.layers.cache import WINDOW_MARGIN
from ddtree_jax.layers.config import StackConfig
from ddtree_jax.layers.kv_cache import ByHead
from ddtree_jax.layers.layer import Block, Hidden, Mixer
from ddtree_jax.layers.linear import Linear, Projections
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.rope import Rope, Rotation
from ddtree_jax.layers.skeleton import Scope, select, static
from ddtree_jax.layers.weights.packed import Packed
from ddtree_jax.ops.attention.entry import tree_attention
from ddtree_jax.ops.attention.mask import KeyValues
from ddtree_jax.ops.backend import backend_for
from ddtree_jax.ops.matmul.fused import Heads
from ddtree_jax.ops.mesh import MODEL
from ddtree_jax.pallas.tiling import PAGE_SIZE


class KeyValueCache(ByHead):
    keys: Float[Array, "pages kv_heads page_size head_size"]
    values: Float[Array, "pages kv_heads page_size head_size"]


class WindowCache(KeyValueCache):
    """The KV cache of a sliding-window layer, which needs only a row's last `window` tokens."""

    window: int = static()

    @property
    def span(self) -> int:
        return self.window + WINDOW_MARGIN


def repeated_heads(mesh: Mesh, heads: int, size: int) -> np.ndarray:
    """The channel indices of `heads`, repeated if there are fewer heads than model shards."""
    copies = max(1, mesh.shape[MODEL] // heads)
    return np.arange(heads * size).reshape(heads, size).repeat(copies, axis=0).ravel()


class Attention(Mixer):
    """A grouped-query attention sublayer.

    Attributes:
        projections: The query, key and value projections. The query's may give each head a second
            half, which gates the head's output.
        scale: Multiplies the scores; one over the square root of the head size if None.
        split_heads: The kernel that splits the heads and applies RoPE, if there is one.
        joins_heads: Whether XLA normalises and rotates all heads together, in fewer kernel
            launches.
    """

    projections: Projections
    output: Linear
    query_norm: RmsNorm | None
    key_norm: RmsNorm | None
    heads: int = static()
    kv_heads: int = static()
    head_size: int = static()
    window: int | None = static()
    rope: Rope = static()
    mesh: Mesh = static()
    scale: float | None = static(default=None)
    sinks: Float[Array, " heads"] | None = None
    split_heads: Callable[..., Any] | None = static(default=None)
    joins_heads: bool = static(default=False)

    @classmethod
    def declare(
        cls,
        scope: Scope,
        config: StackConfig,
        layer: int,
        *,
        head_norms: bool = False,
        input_bias: bool = False,
        output_bias: bool = False,
        gated: bool = False,
        norm_offset: float = 0.0,
    ) -> Self:
        """Declares the attention of one of a stack's layers, under Llama's names.

        Args:
            head_norms: Whether each head's queries and keys have a norm, of `norm_offset`.
            gated: Whether the query projection also gives a gate for each head's output.
        """
        hidden, size = config.hidden_size, config.head_size
        channels = repeated_heads(scope.mesh, config.kv_heads, size)

        def project(name: str, heads: int) -> Linear:
            return Linear.declare(scope / name, heads * size, hidden, split=0, bias=input_bias)

        def project_kv(name: str) -> Linear:
            return jax.tree.map(lambda t: select(t, channels), project(name, config.kv_heads))

        def norm(name: str) -> RmsNorm | None:
            declared = RmsNorm.declare(scope / name, size, config.norm_epsilon, norm_offset)
            return declared if head_norms else None

        query = project("q_proj", config.heads * (2 if gated else 1))
        return cls(
            projections=Projections.of(query, project_kv("k_proj"), project_kv("v_proj")),
            output=Linear.declare(
                scope / "o_proj", hidden, config.heads * size, split=1, bias=output_bias
            ),
            query_norm=norm("q_norm"),
            key_norm=norm("k_norm"),
            heads=config.heads,
            kv_heads=len(channels) // size,
            head_size=size,
            window=config.window(layer),
            rope=config.rope,
            mesh=scope.mesh,
            joins_heads=backend_for(scope.mesh).joins_heads and scope.mesh.shape[MODEL] == 1,
        )

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def attention_heads(self) -> tuple[int, int, int]:
        parts = self.mesh.shape[MODEL]
        return self.heads // parts, self.kv_heads // parts, self.head_size

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> KeyValueCache:
        shape = (rows, self.kv_heads, capacity, self.head_size)
        return KeyValueCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def decoding_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> KeyValueCache:
        if self.window is None:
            return self.empty_cache(rows, capacity, dtype)
        count = -(-(self.window + WINDOW_MARGIN) // PAGE_SIZE)
        if capacity <= count * PAGE_SIZE:
            empty, table = self.empty_cache(rows, capacity, dtype), None
        else:
            # Each row's page table cycles through the same few pages, as a ring buffer.
            empty = self.empty_cache(rows * count, PAGE_SIZE, dtype)
            turning = jnp.arange(-(-capacity // PAGE_SIZE)) % count
            table = count * jnp.arange(rows)[:, None] + turning
        return WindowCache(empty.keys, empty.values, self.window, pages=table)

    def project(
        self, x: Hidden, rotation: Rotation, norm: RmsNorm | None = None, fused: bool = False
    ) -> tuple[Array, Array | None, KeyValues]:
        """The queries, their gates, and the keys and values.

        All but the gates have the heads on axis 1. `fused` says that the caller needs all of them,
        so that they may be computed together.
        """
        whole, is_gated = (
            self.projections.whole,
            self.projections.sizes[0] > self.heads * self.head_size,
        )
        if (fused or whole) and not is_gated and self.joins_heads:
            return self._project_together(x, rotation, norm)
        if fused and self.split_heads and whole and not (is_gated or self.query_norm):
            joined = whole(x, norm=norm).reshape(*x.shape[:-1], -1, self.head_size)
            live = whole.weight.live if isinstance(whole.weight, Packed) else None
            query, keys, values = self.split_heads(joined, *rotation, self.kv_heads, live)
            return query, None, KeyValues(keys, values)
        projections = self.projections
        if self.joins_heads:
            # Without the barrier, XLA would concatenate a copy of the weights of all the layers
            # that project one input.
            x, projections = lax.optimization_barrier((x, projections))
        query, keys, values = (
            projected.reshape(*x.shape[:-1], heads, -1)
            for projected, heads in zip(
                projections(x, norm), (self.heads, self.kv_heads, self.kv_heads), strict=True
            )
        )
        query, gate = jnp.split(query, [self.head_size], axis=-1)
        query = rotation(self.query_norm(query) if self.query_norm else query)
        keys = rotation(self.key_norm(keys) if self.key_norm else keys)
        query, keys, values = (jnp.moveaxis(each, -2, 1) for each in (query, keys, values))
        return query, gate if is_gated else None, KeyValues(keys, values)

    def _project_together(
        self, x: Hidden, rotation: Rotation, norm: RmsNorm | None
    ) -> tuple[Array, None, KeyValues]:
        """Applies one norm and one rotation to all heads. The value heads keep their input."""
        whole, ends = self.projections.whole, (self.heads, self.heads + self.kv_heads)
        sizes = (self.heads, self.kv_heads, self.head_size)
        heads = Heads(*rotation, self.query_norm, self.key_norm, *sizes)
        if whole:
            joined = whole(x, norm=norm, heads=heads)
        else:
            joined = heads(jnp.concatenate(self.projections(x, norm), -1))
        joined = jnp.moveaxis(joined.reshape(*x.shape[:-1], -1, self.head_size), -2, 1)
        # A single row's queries, keys and values lie end to end, so a kernel reads them in place.
        joined = lax.optimization_barrier(joined) if len(x) == 1 else joined
        query, keys, values = jnp.split(joined, ends, axis=1)
        return query, None, KeyValues(keys, values)

    def __call__(
        self,
        x: Hidden,
        cache: KeyValueCache,
        block: Block,
        norm: RmsNorm | None,
        residual: Hidden | None,
    ) -> tuple[Hidden, KeyValues]:
        heads, own = self.attend(x, cache, block, norm)
        return self.output(heads, residual=residual), own

    def attend(
        self, x: Hidden, cache: KeyValueCache, block: Block, norm: RmsNorm | None
    ) -> tuple[Float[Array, "rows blocks nodes channels"], KeyValues]:
        """The heads' outputs for `norm(x)`, side by side, and the nodes' own keys and values."""
        query, gate, own = self.project(x, block.rotations[self.rope], norm, fused=True)
        attended = tree_attention(
            query,
            own,
            KeyValues(cache.keys, cache.values),
            cache.seen_through(block.mask.replace(window=self.window)),
            implementation=block.attention,
            mesh=self.mesh,
            scale=self.scale,
            sinks=self.sinks,
        )
        attended = jnp.moveaxis(attended, 1, -2)
        if gate is not None:
            attended *= jax.nn.sigmoid(gate)
        return attended.reshape(*x.shape[:-1], -1), own


def attention_heads(*models: Any) -> list[tuple[int, int, int]]:
    """The distinct (query heads, KV heads, head size) on one device, in the models' order."""
    nodes = jax.tree.leaves(models, is_leaf=lambda node: isinstance(node, Mixer))
    found = (node.attention_heads for node in nodes if isinstance(node, Mixer))
    return list(dict.fromkeys(filter(None, found)))
