"""Grouped-query attention with RoPE, and its cache."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ddtree_jax.layers.cache import AcceptedPath, Positional, with_length
from ddtree_jax.layers.config import StackConfig
from ddtree_jax.layers.layer import Block, Hidden, Layer, Mlp
from ddtree_jax.layers.linear import Linear, Projections
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.rope import Rope, Rotation
from ddtree_jax.layers.skeleton import Scope, select, static
from ddtree_jax.ops.attention.entry import tree_attention
from ddtree_jax.ops.heads import split_heads
from ddtree_jax.ops.mesh import DATA, MODEL, constrain
from ddtree_jax.pallas.mask import KeyValues


class KeyValueCache(Positional):
    keys: Float[Array, "rows kv_heads capacity head_size"]
    values: Float[Array, "rows kv_heads capacity head_size"]

    def commit(self, pending: KeyValues, path: AcceptedPath) -> Self:
        def write(old: Array, new: Array) -> Array:
            return path.write(old, path.gather(new[:, :, 0], axis=2), axis=2)

        return type(self)(write(self.keys, pending.keys), write(self.values, pending.values))

    def resize(self, capacity: int) -> Self:
        return type(self)(*(with_length(x, capacity, axis=2) for x in (self.keys, self.values)))

    def place(self, mesh: Mesh) -> Self:
        return type(self)(*(constrain(x, mesh, DATA, MODEL) for x in (self.keys, self.values)))


def repeated_heads(mesh: Mesh, heads: int, size: int) -> np.ndarray:
    """The channels of `heads`, each head repeated if there are too few for one on every device."""
    copies = max(1, mesh.shape[MODEL] // heads)
    return np.arange(heads * size).reshape(heads, size).repeat(copies, axis=0).ravel()


class Attention(struct.PyTreeNode):
    """
    Attributes:
        projections: Of the query, the key and the value. The first may give each head a second
            half, which gates the head's output.
        scale: Of the scores; one over the root of the head size if None.
        in_one_call: Whether a kernel may split and rotate the heads.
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
    in_one_call: bool = static(default=False)

    @classmethod
    def declare(
        cls,
        scope: Scope,
        config: StackConfig,
        layer: int,
        *,
        head_norms: bool,
        input_bias: bool,
        output_bias: bool,
        gated: bool = False,
        norm_offset: float = 0.0,
    ) -> Self:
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
        )

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> KeyValueCache:
        shape = (rows, self.kv_heads, capacity, self.head_size)
        return KeyValueCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def project(
        self, x: Hidden, rotation: Rotation, norm: RmsNorm | None = None, fused: bool = False
    ) -> tuple[Array, Array | None, KeyValues]:
        """The queries, their gates, and the keys and values; all but the gates by head first."""
        whole, is_gated = (
            self.projections.whole,
            self.projections.sizes[0] > self.heads * self.head_size,
        )
        if fused and whole and not (is_gated or self.query_norm):
            joined = whole(x, norm=norm).reshape(*x.shape[:-1], -1, self.head_size)
            query, keys, values = split_heads(joined, *rotation, self.kv_heads)
            return query, None, KeyValues(keys, values)
        query, keys, values = (
            projected.reshape(*x.shape[:-1], heads, -1)
            for projected, heads in zip(
                self.projections(x, norm), (self.heads, self.kv_heads, self.kv_heads), strict=True
            )
        )
        query, gate = jnp.split(query, [self.head_size], axis=-1)
        query = rotation(self.query_norm(query) if self.query_norm else query)
        keys = rotation(self.key_norm(keys) if self.key_norm else keys)
        query, keys, values = (jnp.moveaxis(each, -2, 1) for each in (query, keys, values))
        return query, gate if is_gated else None, KeyValues(keys, values)

    def __call__(
        self,
        x: Hidden,
        cache: KeyValueCache,
        block: Block,
        norm: RmsNorm | None,
        residual: Hidden | None,
    ) -> tuple[Hidden, KeyValues]:
        fused = self.in_one_call and block.attention != "xla"  # which must have a derivative
        query, gate, own = self.project(x, block.rotations[self.rope], norm, fused)
        attended = tree_attention(
            query,
            own,
            KeyValues(cache.keys, cache.values),
            block.mask.replace(window=self.window),
            implementation=block.attention,
            mesh=self.mesh,
            scale=self.scale,
            sinks=self.sinks,
        )
        attended = jnp.moveaxis(attended, 1, -2)
        if gate is not None:
            attended *= jax.nn.sigmoid(gate)
        return self.output(attended.reshape(*x.shape[:-1], -1), residual=residual), own


def qwen3_layer(scope: Scope, stack: StackConfig, index: int, bias: bool) -> Layer:
    """Qwen3's, which most drafters are made of too."""
    attention = Attention.declare(
        scope / "self_attn", stack, index, head_norms=True, input_bias=bias, output_bias=bias
    )
    mlp = Mlp.declare(scope / "mlp", stack.hidden_size, stack.mlp_size)
    return Layer.declare(scope, stack, attention, mlp)


def attention_heads(*models: Any) -> list[tuple[int, int, int]]:
    """The distinct (query heads, KV heads, head size) on one device, in the models' order."""
    nodes = jax.tree.leaves(models, is_leaf=lambda node: isinstance(node, Attention))
    found = (
        (a.heads // a.mesh.shape[MODEL], a.kv_heads // a.mesh.shape[MODEL], a.head_size)
        for a in nodes
        if isinstance(a, Attention)
    )
    return list(dict.fromkeys(found))
