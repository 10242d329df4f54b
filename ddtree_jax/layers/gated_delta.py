"""Gated DeltaNet layers (arXiv 2412.06464), over a whole tree at once.

A node's state is `S = a S' + k u^T`, where `S'` is its parent's and `u = beta (v - a S'^T k)`.
Unrolled along a path, a state is the committed one plus a decayed sum of `k u^T` over the node's
ancestors. So all `u` solve one triangular system, and no node needs a state of its own.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ddtree_jax.layers.attention import repeated_heads
from ddtree_jax.layers.cache import AcceptedPath
from ddtree_jax.layers.kv_cache import LayerCache
from ddtree_jax.layers.layer import Block, Hidden, Mixer
from ddtree_jax.layers.linear import Linear, Projections
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.skeleton import Scope, select, static
from ddtree_jax.ops import tree_solve
from ddtree_jax.ops.attention.mask import unpack_bits
from ddtree_jax.ops.matmul.xla import einsum
from ddtree_jax.ops.mesh import DATA, MODEL, constrain, for_each_shard

PerNode = Float[Array, "rows heads nodes size"]


class _Pending(NamedTuple):
    inputs: tuple[PerNode, ...]
    key: PerNode
    update: PerNode
    log_decay: Float[Array, "rows heads nodes"]


class Recurrent(LayerCache):
    """The cache of a Gated DeltaNet layer: its recurrent state and its convolutions' inputs.

    Attributes:
        tails: The last committed inputs of the query's, the key's and the value's convolution.
    """

    state: Float[Array, "rows heads key_size value_size"]
    tails: tuple[Float[Array, "rows heads tail size"], ...]

    def commit(self, pending: _Pending, path: AcceptedPath) -> "Recurrent":
        kept = jnp.arange(path.nodes.shape[1]) < path.count[:, None]

        def along_path(x: Array) -> Array:
            return jnp.where(jnp.expand_dims(kept, (1, *range(3, x.ndim))), path.gather(x, 2), 0)

        def slide(tail: Array, new: Array) -> Array:
            last = path.replace(nodes=path.count[:, None] + jnp.arange(tail.shape[2]))
            return last.gather(jnp.concatenate([tail, new], axis=2), 2)

        inputs, key, update, log_decay = jax.tree.map(along_path, pending)
        decayed_key = key * jnp.exp(_sums_of_later(log_decay))[..., None]
        added = einsum("rhnk,rhnv->rhkv", decayed_key, update)
        state = self.state * jnp.exp(log_decay.sum(-1))[..., None, None] + added
        return Recurrent(state, tuple(map(slide, self.tails, inputs)))

    def place(self, mesh: Mesh) -> "Recurrent":
        placed: Recurrent = jax.tree.map(lambda x: constrain(x, mesh, DATA, MODEL), self)
        return placed


def _sums_of_later(values: Array) -> Array:
    """For each entry of the last axis, the sum of the later ones."""
    later = jnp.concatenate([values[..., 1:], jnp.zeros_like(values[..., :1])], axis=-1)
    return lax.cumsum(later, axis=values.ndim - 1, reverse=True)


class Convolved(struct.PyTreeNode):
    """A short causal convolution along each node's path, for the query, the key or the value."""

    taps: Float[Array, "channels 1 taps"]
    size: int = static()

    def by_head(self, projected: Float[Array, "rows nodes channels"]) -> PerNode:
        return projected.reshape(*projected.shape[:2], -1, self.size).swapaxes(1, 2)

    def convolve(
        self, inputs: PerNode, tail: Array, past: Int[Array, "rows nodes taps"]
    ) -> PerNode:
        """Convolves each node's window. `past` indexes `tail` and then `inputs`, oldest first."""
        history = jnp.concatenate([tail, inputs], axis=2).astype(jnp.float32)
        windows = jax.vmap(lambda row, index: row[:, index])(history, past)
        taps = self.taps.reshape(-1, 1, self.size, past.shape[-1]).swapaxes(2, 3)
        return jax.nn.silu((windows * taps).sum(3))


class GatedDelta(Mixer):
    """A Gated DeltaNet sublayer, the recurrent layer of Qwen3.5."""

    projections: Projections  # of the query, the key and the value
    streams: tuple[Convolved, ...]
    gate: Linear
    beta_and_step: Projections
    step_bias: Float[Array, " heads"]
    log_rate: Float[Array, " heads"]
    norm: RmsNorm
    output: Linear
    mesh: Mesh = static()

    @classmethod
    def declare(
        cls,
        scope: Scope,
        hidden: int,
        keys: tuple[int, int],
        values: tuple[int, int],
        taps: int,
        epsilon: float,
    ) -> "GatedDelta":
        """Declares the layer. `keys` and `values` are each (number of heads, head size)."""
        (key_heads, key_size), (heads, size) = keys, values
        key_width, width = key_heads * key_size, heads * size
        fused = Linear.declare(scope / "in_proj_qkv", 2 * key_width + width, hidden, split=0)
        kernel = scope.tensor("conv1d.weight", 2 * key_width + width, 1, taps, split=0)
        key_channels = repeated_heads(scope.mesh, key_heads, key_size)

        channels = (key_channels, key_width + key_channels, 2 * key_width + np.arange(width))

        def parts(whole: Any) -> list[Any]:
            return [jax.tree.map(functools.partial(select, entries=c), whole) for c in channels]

        return cls(
            projections=Projections.of(*parts(fused)),
            streams=tuple(map(Convolved, parts(kernel), (key_size, key_size, size))),
            gate=Linear.declare(scope / "in_proj_z", width, hidden, split=0),
            beta_and_step=Projections.of(
                Linear.declare(scope / "in_proj_b", heads, hidden, split=0),
                Linear.declare(scope / "in_proj_a", heads, hidden, split=0),
            ),
            step_bias=scope.tensor("dt_bias", heads, split=0, fill=0.0, dtype=jnp.float32),
            log_rate=scope.tensor("A_log", heads, split=0, fill=0.0, dtype=jnp.float32),
            norm=RmsNorm.declare(scope / "norm", size, epsilon),
            output=Linear.declare(scope / "out_proj", hidden, width, split=1),
            mesh=scope.mesh,
        )

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> Recurrent:
        _, key, value = self.streams
        tails = (
            jnp.zeros((rows, s.taps.shape[0] // s.size, s.taps.shape[-1] - 1, s.size), dtype)
            for s in self.streams
        )
        state = jnp.zeros((rows, self.log_rate.shape[0], key.size, value.size), jnp.float32)
        return Recurrent(state, tuple(tails))

    def __call__(
        self,
        x: Hidden,
        cache: Recurrent,
        block: Block,
        norm: RmsNorm | None,
        residual: Hidden | None,
    ) -> tuple[Hidden, _Pending]:
        tokens, mask = (norm(x) if norm else x)[:, 0], block.mask
        ancestors = unpack_bits(mask.bits[:, 0], mask.positions.shape[-1])
        past = _window_indices(ancestors, self.streams[0].taps.shape[-1])
        projected = [mask.spread(each, axis=1) for each in self.projections(tokens, None)]
        inputs = tuple(map(Convolved.by_head, self.streams, projected))
        query, key, value = (
            stream.convolve(new, tail, past)
            for stream, new, tail in zip(self.streams, inputs, cache.tails, strict=True)
        )
        query, key = (
            jnp.repeat(
                v * lax.rsqrt((v * v).sum(-1, keepdims=True) + 1e-6),
                value.shape[1] // v.shape[1],
                axis=1,
            )
            for v in (query, key)
        )
        sums = [mask.spread(part.in_float32(tokens), axis=1) for part in self.beta_and_step.parts]
        beta, step = jnp.split(sums[0], 2, axis=-1) if self.beta_and_step.whole else sums
        beta, step = jax.nn.sigmoid(beta).swapaxes(1, 2), jax.nn.softplus(step + self.step_bias)
        log_decay = (-jnp.exp(self.log_rate) * step).swapaxes(1, 2)

        paths = tree_solve.for_kernel(mask, value.shape[-1], self.mesh, block.attention)
        rule = for_each_shard(_delta_rule, self.mesh, len(ancestors))
        read, update = rule((ancestors, paths), (query, key, value, beta, log_decay, cache.state))
        read = self.norm(mask.pack(read.swapaxes(1, 2), axis=1)).reshape(*tokens.shape[:2], -1)
        gated = (read * jax.nn.silu(self.gate.in_float32(tokens))).astype(x.dtype)
        return self.output(gated[:, None], residual=residual), _Pending(
            inputs, key, update, log_decay
        )


def _window_indices(
    ancestors: Bool[Array, "rows nodes nodes"], taps: int
) -> Int[Array, "rows nodes taps"]:
    """Each node's window, oldest first, as indices into the tail followed by the nodes."""
    depth = ancestors.sum(-1) - 1
    wanted = depth[..., None] + jnp.arange(1 - taps, 1)
    found = ancestors[:, :, None] & (depth[:, None, None] == wanted[..., None])
    return taps - 1 + jnp.where(wanted >= 0, found.argmax(-1), wanted)


def _delta_rule(
    by_row: tuple[Bool[Array, "rows nodes nodes"], tree_solve.Ancestors | None],
    by_head: tuple[Array, ...],
) -> tuple[PerNode, PerNode]:
    """What each node reads from its state, and the `u` that it adds to its parent's."""
    ancestors, paths = by_row
    query, key, value, beta, log_decay, state = by_head
    on_path = jnp.where(ancestors[:, None], log_decay[:, :, None], 0)
    from_state = jnp.exp(on_path.sum(-1))[..., None]
    # Summed from the node back to the ancestor; a difference of two long sums would lose digits.
    from_ancestor = jnp.where(ancestors[:, None], jnp.exp(_sums_of_later(on_path)), 0)

    def overlap(x: Array) -> Array:
        return from_ancestor * einsum("rhik,rhjk->rhij", x, key)

    def read_state(x: Array) -> Array:
        return from_state * einsum("rhnk,rhkv->rhnv", x, state)

    beta = beta[..., None]
    update = tree_solve.solve(beta * overlap(key), beta * (value - read_state(key)), paths)
    read = read_state(query) + einsum("rhij,rhjv->rhiv", overlap(query), update)
    return read * query.shape[-1] ** -0.5, update
