"""Multi-head latent attention (arXiv 2405.04434), in its absorbed form.

A head's keys and values are linear maps of one latent that all heads share. With the keys' map
moved to the query, and the values' to the output, it is attention with one KV head, whose key is
the latent followed by a few rotary channels. That key serves as the value too: the output's rotary
channels are dropped, so that no part of the cache is ever cut out.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ddtree_jax.layers.config import StackConfig
from ddtree_jax.layers.kv_cache import ByHead
from ddtree_jax.layers.layer import Block, Hidden, Mixer
from ddtree_jax.layers.layouts import by_head, transposed
from ddtree_jax.layers.linear import Linear, Projections, declare_matrix
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.rope import Rope
from ddtree_jax.layers.skeleton import Model, Scope, select, static
from ddtree_jax.layers.weights.weight import Dense
from ddtree_jax.ops.attention.entry import tree_attention
from ddtree_jax.ops.attention.mask import KeyValues
from ddtree_jax.ops.backend import backend_for
from ddtree_jax.ops.mesh import MODEL

_INNER_EPSILON = 1e-6  # for the norms of the two latents, whatever the config's epsilon is


class LatentSizes(NamedTuple):
    """The sizes of a latent attention layer.

    Attributes:
        query_latent: The size of the queries' latent; None if they are projected straight from the
            input.
        plain, rotary: The numbers of a query head's channels without and with RoPE, in this order.
    """

    query_latent: int | None
    latent: int
    plain: int
    rotary: int
    value: int


class Absorbed(NamedTuple):
    """The queries and keys of a block's nodes, in the absorbed form.

    Attributes:
        query_source: The normed latent that the queries were made from.
    """

    query: Float[Array, "rows heads blocks nodes width"]
    keys: Float[Array, "rows 1 blocks nodes width"]
    query_source: Array


class LatentCache(ByHead):
    keys: Float[Array, "pages 1 page_size width"]


def with_pairs_apart(part: Model, width: int, first: int, rotary: int) -> Model:
    """Reorders a skeleton's outputs, so that rotate-half RoPE acts as interleaved RoPE would.

    In each run of `width` outputs, the `rotary` ones start at `first`.
    """
    run = np.arange(width)
    run[first : first + rotary] = first + np.arange(rotary).reshape(-1, 2).T.ravel()

    def reordered(tensor: Any) -> Any:
        starts = np.arange(0, tensor.shape[0], width)[:, None] if tensor.shape else 0
        return select(tensor, (starts + run).ravel())

    changed: Model = jax.tree.map(reordered, part)
    return changed


class LatentAttention(Mixer):
    """A multi-head latent attention (MLA) sublayer.

    Attributes:
        projections: Two projections of the input: to the queries or their latent, and to the KV
            latent with the rotary key.
        absorb, expand: A matrix for each head: from its query's channels without RoPE to the
            latent, and from the latent to its value.
    """

    projections: Projections
    query_norm: RmsNorm | None
    query: Linear | None
    latent_norm: RmsNorm
    absorb: Linear
    expand: Linear
    output: Linear
    heads: int = static()
    sizes: LatentSizes = static()
    scale: float = static()
    rope: Rope = static()
    mesh: Mesh = static()

    @classmethod
    def declare(
        cls,
        scope: Scope,
        config: StackConfig,
        sizes: LatentSizes,
        *,
        scale: float,
        bias: bool,
        adjacent_pairs: bool,
        **more: Any,
    ) -> Self:
        hidden, heads = config.hidden_size, config.heads
        query_latent, latent, plain, rotary, value = sizes

        def rotating(linear: Linear, before: int) -> Linear:
            apart = with_pairs_apart(linear, before + rotary, before, rotary)
            return apart if adjacent_pairs else linear

        def queries(name: str, inputs: int) -> Linear:
            linear = Linear.declare(scope / name, heads * (plain + rotary), inputs, split=0)
            return rotating(linear, plain)

        def stack(values: Any) -> Linear:
            return Linear(
                Dense(values, never_quantised=True, matmul=backend_for(scope.mesh).matmul)
            )

        if query_latent is None:
            first, query_norm, query = queries("q_proj", hidden), None, None
        else:
            first = Linear.declare(scope / "q_a_proj", query_latent, hidden, bias=bias)
            query_norm = RmsNorm.declare(scope / "q_a_layernorm", query_latent, _INNER_EPSILON)
            query = queries("q_b_proj", query_latent)
        keys = Linear.declare(scope / "kv_a_proj_with_mqa", latent + rotary, hidden, bias=bias)
        maps = by_head(declare_matrix(scope / "kv_b_proj", heads * (plain + value), latent), heads)
        return cls(
            projections=Projections.of(first, rotating(keys, latent)),
            query_norm=query_norm,
            query=query,
            latent_norm=RmsNorm.declare(scope / "kv_a_layernorm", latent, _INNER_EPSILON),
            absorb=stack(transposed(select(maps, np.arange(plain), axis=1))),
            expand=stack(select(maps, plain + np.arange(value), axis=1)),
            output=Linear.declare(scope / "o_proj", hidden, heads * value, split=1, bias=bias),
            heads=heads,
            sizes=sizes,
            scale=scale,
            rope=config.rope,
            mesh=scope.mesh,
            **more,
        )

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def attention_heads(self) -> tuple[int, int, int]:
        return self.heads // self.mesh.shape[MODEL], 1, self.sizes.latent + self.sizes.rotary

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> LatentCache:
        return LatentCache(jnp.zeros((rows, 1, capacity, self.attention_heads[-1]), dtype))

    def __call__(
        self, x: Hidden, cache: Any, block: Block, norm: RmsNorm | None, residual: Hidden | None
    ) -> tuple[Hidden, Any]:
        x = norm(x) if norm else x
        attended, pending = self.attend(x, self._absorbed(x, block), cache, block)
        values = _each_head(self.expand, jnp.moveaxis(attended, 1, -2)[..., : self.sizes.latent])
        return self.output(values.reshape(*x.shape[:-1], -1), residual=residual), pending

    def attend(self, x: Hidden, own: Absorbed, cache: Any, block: Block) -> tuple[Array, Any]:
        """Each head's weighted sum of keys, and the nodes' new entries for the KV cache."""
        attended = tree_attention(
            own.query,
            KeyValues(own.keys, own.keys),
            KeyValues(cache.keys, cache.keys),
            cache.seen_through(block.mask),
            implementation=block.attention,
            mesh=self.mesh,
            scale=self.scale,
        )
        return attended, own.keys

    def _absorbed(self, x: Hidden, block: Block) -> Absorbed:
        rotation = block.rotations[self.rope]
        source, shared = self.projections(x, None)
        source = self.query_norm(source) if self.query_norm else source
        query = (self.query(source) if self.query else source).reshape(
            *x.shape[:-1], self.heads, -1
        )
        plain, rotary = jnp.split(query, [self.sizes.plain], axis=-1)
        query = jnp.concatenate([_each_head(self.absorb, plain), rotation(rotary)], axis=-1)
        latent, rotary = jnp.split(shared[..., None, :], [self.sizes.latent], axis=-1)
        keys = jnp.concatenate([self.latent_norm(latent), rotation(rotary)], axis=-1)
        return Absorbed(jnp.moveaxis(query, -2, 1), jnp.moveaxis(keys, -2, 1), source)


def _each_head(stack: Linear, x: Float[Array, "*tokens heads inputs"]) -> Array:
    axes = jax.tree.map(lambda array: 0 if array.ndim else None, stack)
    return jax.vmap(Linear.__call__, in_axes=(axes, -2), out_axes=-2)(stack, x)
