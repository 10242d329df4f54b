"""A mixture of experts, whose work is proportional to the experts chosen."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from ddtree_jax.layers.layer import Hidden, Mlp
from ddtree_jax.layers.linear import Linear, Projections
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.skeleton import Scope, select, stack, static
from ddtree_jax.layers.storage.weight import Dense
from ddtree_jax.ops.mesh import DATA, constrain, row_groups
from ddtree_jax.ops.platform import platform_of
from ddtree_jax.ops.product import sum_in_pairs

# Bounds the expert weights that are gathered at one time.
_TILES_AT_ONCE = 32


class Experts(struct.PyTreeNode):
    """Each token goes through its `chosen` best experts, and through the shared one if any.

    Attributes:
        experts: With a leading axis of experts on every array. Each is split by its columns.
        normalise: Whether the chosen experts' weights are scaled to sum to 1.
    """

    router: Linear
    experts: Mlp
    shared: Mlp | None
    shared_gate: Linear | None
    chosen: int = static()
    normalise: bool = static()
    mesh: Mesh = static()

    @classmethod
    def declare(
        cls,
        scope: Scope,
        hidden: int,
        size: int,
        count: int,
        chosen: int,
        normalise: bool,
        shared_size: int | None = None,
    ) -> "Experts":
        if not 1 <= chosen <= count:
            raise ValueError(f"{chosen} of {count} experts cannot be chosen")
        shared = shared_gate = None
        if shared_size:
            shared = Mlp.declare(scope / "shared_expert", hidden, shared_size)
            shared_gate = Linear.declare(scope / "shared_expert_gate", 1, hidden)
        router = Linear.declare(scope / "gate", count, hidden)
        if isinstance(router.weight, Dense):
            router = router.replace(weight=router.weight.replace(delicate=True))
        experts = _declare_experts(scope / "experts", hidden, size, count)
        return cls(router, experts, shared, shared_gate, chosen, normalise, scope.mesh)

    def __call__(
        self, x: Hidden, norm: RmsNorm | None = None, residual: Hidden | None = None
    ) -> Hidden:
        x = norm(x) if norm else x
        # Tokens are sorted by expert within each device's rows, so none changes device.
        tokens = constrain(
            x.reshape(row_groups(self.mesh, len(x)), -1, x.shape[-1]), self.mesh, DATA
        )
        scores = self.router.in_float32(tokens)
        best, chosen = lax.top_k(scores, self.chosen)
        weights, rivals = (
            jnp.exp(x - best[..., :1]) for x in (best, best if self.normalise else scores)
        )
        weights /= sum_in_pairs(rivals, -1)[..., None]
        outputs = jax.vmap(self._grouped)(tokens, chosen)
        mixed = sum_in_pairs(outputs * weights[..., None], -2).reshape(x.shape).astype(x.dtype)
        if self.shared is not None and self.shared_gate is not None:
            mixed += jax.nn.sigmoid(self.shared_gate(x)) * self.shared(x)
        return mixed if residual is None else residual + mixed

    def _grouped(
        self, x: Float[Array, "tokens hidden"], chosen: Int[Array, "tokens chosen"]
    ) -> Float[Array, "tokens chosen hidden"]:
        """Deals the (token, expert) pairs into tiles of one expert each: a product for each tile.

        `lax.ragged_dot` would do, but on a CPU it runs every expert on every token.
        """
        expert, count, pairs = chosen.ravel(), self.router.outputs, chosen.size
        size = 1 << (-(-pairs // count) - 1).bit_length()
        tiles = (pairs + min(count, pairs) * (size - 1)) // size  # at worst
        is_expert = expert[:, None] == jnp.arange(count)
        tiles_of = -(-is_expert.sum(0) // size)
        rank = (is_expert.cumsum(0) * is_expert).sum(1) - 1
        place = (tiles_of.cumsum() - tiles_of)[expert] * size + rank
        token = jnp.zeros(tiles * size, jnp.int32).at[place].set(jnp.arange(pairs) // self.chosen)
        tile_expert = jnp.zeros(tiles, jnp.int32).at[place // size].set(expert)

        def one_tile(tile: tuple[Array, Array]) -> Array:
            index, inputs = tile
            mlp: Mlp = jax.tree.map(lambda stacked: stacked[index], self.experts)
            return mlp(inputs)

        inputs = x[token].reshape(tiles, size, -1)
        outputs = lax.map(one_tile, (tile_expert, inputs), batch_size=min(tiles, _TILES_AT_ONCE))
        return outputs.reshape(tiles * size, -1)[place].reshape(*chosen.shape, -1)


def _declare_experts(scope: Scope, hidden: int, size: int, count: int) -> Mlp:
    """Checkpoints have either three tensors for each expert, or two for all of them."""
    if scope.checkpoint is not None and scope.stored_shape("gate_up_proj") is None:
        separate = [Mlp.declare(scope / index, hidden, size) for index in range(count)]
        stacked: Mlp = jax.tree.map(stack, *separate)
        return stacked
    fused = scope.tensor("gate_up_proj", count, 2 * size, hidden, split=1)
    gate, up = (select(fused, half, axis=1) for half in np.arange(2 * size).reshape(2, -1))
    down = scope.tensor("down_proj", count, hidden, size, split=2)

    def linear(values: Any) -> Linear:
        return Linear(Dense(values, product=platform_of(scope.mesh).product))

    return Mlp(Projections.of(linear(gate), linear(up)), linear(down))
