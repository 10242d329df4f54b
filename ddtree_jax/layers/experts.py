"""A mixture of experts, whose work is proportional to the experts chosen."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from ddtree_jax.layers.layer import FeedForward, Hidden, Mlp
from ddtree_jax.layers.linear import Linear, Projections
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.padding import SkipsPadding, skipping_padding
from ddtree_jax.layers.routing import Router
from ddtree_jax.layers.skeleton import Scope, each_part, select, stack, static
from ddtree_jax.layers.weights.packed import Packed
from ddtree_jax.layers.weights.weight import Chosen, Dense, Weight, gather
from ddtree_jax.ops.backend import backend_for
from ddtree_jax.ops.flat import Flat
from ddtree_jax.ops.mesh import DATA, constrain, row_groups
from ddtree_jax.ops.same_bits import sum_in_pairs, times
from ddtree_jax.pallas.matmul.tiling import TILES

# Bounds the expert weights that are gathered at one time.
_TILES_AT_ONCE = 32


class Experts(struct.PyTreeNode, SkipsPadding):
    """An MoE sublayer: each token goes through its routed experts, and through `shared` if set.

    Attributes:
        experts: One MLP with a leading axis of experts on every array. Each expert is sharded along
            its intermediate columns.
        is_live: Which tokens are not padding, and so go to experts; all of them if None.
    """

    router: Router
    experts: Mlp
    shared: FeedForward | None
    mesh: Mesh = static()
    is_live: Bool[Array, "groups tokens"] | None = None

    @classmethod
    def of(
        cls, scope: Scope, router: Router, experts: Mlp, shared: FeedForward | None = None
    ) -> "Experts":
        if not 1 <= router.chosen <= router.scorer.outputs:
            raise ValueError(f"{router.chosen} of {router.scorer.outputs} experts cannot be chosen")
        return cls(router, experts, shared, scope.mesh)

    def for_tokens(self, flat: Flat) -> "Experts":
        router, shared = skipping_padding((self.router, self.shared), flat)
        return self.replace(router=router, shared=shared, is_live=flat.is_live)

    def __call__(
        self, x: Hidden, norm: RmsNorm | None = None, residual: Hidden | None = None
    ) -> Hidden:
        x = norm(x) if norm else x
        mixed = self.routed(x, by=x)
        if self.shared is not None:
            mixed += self.shared(x, None, None)
        return mixed if residual is None else residual + mixed

    def routed(self, x: Hidden, by: Hidden) -> Hidden:
        """The weighted sum of the experts that the router chooses when it is given `by`."""
        # Tokens are sorted by expert within each device's rows, so none changes device.
        shape = (row_groups(self.mesh, len(x)), -1, x.shape[-1])
        tokens, by = (constrain(each.reshape(shape), self.mesh, DATA) for each in (x, by))
        weights, chosen = self.router(by)
        if self.is_live is not None:
            chosen = jnp.where(self.is_live.reshape(*chosen.shape[:2], 1), chosen, -1)
        outputs = times(self._through_experts(tokens, chosen), weights[..., None])
        mixed = sum_in_pairs(jnp.where(chosen[..., None] < 0, 0, outputs), -2)
        return mixed.reshape(x.shape).astype(x.dtype)

    def _through_experts(
        self, x: Float[Array, "groups tokens hidden"], chosen: Int[Array, "groups tokens chosen"]
    ) -> Float[Array, "groups tokens chosen hidden"]:
        count, pairs = self.router.scorer.outputs, chosen[0].size
        backend = backend_for(self.mesh)
        linears = (*self.experts.gate_and_up.parts, self.experts.down)
        if all(
            isinstance(each.weight, Packed) and each.weight.stored.in_panels for each in linears
        ):
            return _run_in_cpu_kernel(self.experts, chosen, x)
        in_xla = each_part(self.experts, Weight, lambda weight: weight.replace(kernel=None))
        if all(linear.weight.tested_kernel(x.dtype) for linear in linears):
            size = kernel_tile(pairs, count)
            compute = functools.partial(_run_in_gpu_kernel, self.experts)
        elif 3 * pairs > count and x.shape[1] <= backend.tokens_for_every_expert:
            # Most experts are needed, and gathering one would move its weights three times. So
            # every expert runs on every token.
            outputs = jax.vmap(lambda mlp: mlp(x), out_axes=2)(in_xla)
            return jnp.take_along_axis(outputs, chosen[..., None], 2)
        else:
            run = (
                _run_used_tiles
                if self.is_live is not None and not backend.has_free_tokens
                else _run_gathered
            )
            size, compute = _power_of_two(pairs, count), functools.partial(run, in_xla)
        numbers, inputs, places = jax.vmap(functools.partial(dispatch, size=size, count=count))(
            x, chosen
        )
        outputs = compute(numbers, inputs).reshape(len(x), -1, x.shape[-1])
        return jax.vmap(operator.getitem)(outputs, places)


def _power_of_two(pairs: int, count: int) -> int:
    """The least power of two that is at least `pairs / count`."""
    return 1 << (-(-pairs // count) - 1).bit_length()


def kernel_tile(pairs: int, count: int) -> int:
    """The number of tokens in a tile of the GPU kernel.

    It is twice an expert's mean share of the (token, expert) pairs, so that few experts need a
    second tile.
    """
    return min(max(_power_of_two(2 * pairs, count), TILES[0]), TILES[-1])


def dispatch(
    x: Float[Array, "tokens hidden"], chosen: Int[Array, "tokens chosen"], size: int, count: int
) -> tuple[Int[Array, " tiles"], Float[Array, "tiles size hidden"], Int[Array, "tokens chosen"]]:
    """Dispatches the (token, expert) pairs into tiles, each of which belongs to one expert.

    `lax.ragged_dot` would need no tiles, but it runs every expert on every token. A pair whose
    expert is -1 gets no tile, and an arbitrary index.

    Returns:
        Each tile's expert, or -1 if the tile is unused; each tile's inputs; and each pair's index
        in the flattened tiles.
    """
    expert, pairs = chosen.ravel(), chosen.size
    if len(x) <= size and pairs <= count:
        # This takes fewer kernel launches: each expert's first pair gets a tile, which holds every
        # token.
        pair = jnp.arange(pairs)
        first = (expert[:, None] == expert).argmax(1) if len(x) > 1 else pair
        inputs = jnp.tile(jnp.pad(x, [(0, size - len(x)), (0, 0)]), (pairs, 1, 1))
        place = first.reshape(chosen.shape) * size + jnp.arange(len(x))[:, None]
        return jnp.where(first == pair, expert, -1), inputs, place
    tiles = (pairs + min(count, pairs) * (size - 1)) // size  # at worst
    is_expert = expert[:, None] == jnp.arange(count)
    tiles_of = -(-is_expert.sum(0) // size)
    ends = tiles_of.cumsum()
    rank = (is_expert.cumsum(0) * is_expert).sum(1) - 1
    place = jnp.where(expert < 0, 0, (ends - tiles_of)[expert] * size + rank)
    token = jnp.zeros(tiles * size, jnp.int32)
    token = token.at[jnp.where(expert < 0, len(token), place)].set(
        jnp.arange(pairs) // chosen.shape[1], mode="drop"
    )
    numbers = (ends <= jnp.arange(tiles)[:, None]).sum(1)
    inputs = x[token].reshape(tiles, size, -1)
    return jnp.where(numbers < count, numbers, -1), inputs, place.reshape(chosen.shape)


def _run_in_cpu_kernel(experts: Mlp, chosen: Int[Array, "*tokens chosen"], x: Array) -> Array:
    """Runs the C++ kernel, which sorts the pairs by expert and reads the weights in place."""

    def of_pairs(stacked: Linear) -> Linear:
        bias = None if stacked.bias is None else stacked.bias[chosen]
        return Linear(stacked.weight.replace(chosen=chosen), bias)

    return each_part(experts, Linear, of_pairs)(x[..., None, :])


def _run_in_gpu_kernel(experts: Mlp, numbers: Int[Array, "groups tiles"], inputs: Array) -> Array:
    """Runs each tile through its expert with the GPU kernel, which reads the weights in place."""

    def chosen(stacked: Linear) -> Linear:
        bias = None if stacked.bias is None else stacked.bias[numbers][:, :, None]
        return Linear(Chosen(stacked.weight, numbers.ravel()), bias)

    return each_part(experts, Linear, chosen)(inputs)


def _run_gathered(experts: Mlp, numbers: Int[Array, "groups tiles"], inputs: Array) -> Array:
    """Runs each tile through a gathered copy of its expert, in XLA."""

    def one_tile(tile: tuple[Array, Array]) -> Array:
        number, inputs = tile
        mlp: Mlp = jax.tree.map(lambda stacked: gather(stacked, number), experts)
        return mlp(inputs)

    at_once = min(numbers.shape[1], _TILES_AT_ONCE)
    outputs: Array = jax.vmap(lambda *x: lax.map(one_tile, x, batch_size=at_once))(numbers, inputs)
    return outputs


def _run_used_tiles(experts: Mlp, numbers: Int[Array, "groups tiles"], inputs: Array) -> Array:
    """As `_run_gathered`, in a loop that skips the unused tiles. It has no reverse derivative."""
    is_used = (numbers >= 0).any(0)
    used = jnp.argsort(~is_used)

    def run(turn: Array, outputs: Array) -> Array:
        tile = [lax.dynamic_slice_in_dim(x, used[turn], 1, axis=1) for x in (numbers, inputs)]
        return lax.dynamic_update_slice_in_dim(
            outputs, _run_gathered(experts, *tile), used[turn], 1
        )

    outputs: Array = lax.fori_loop(0, is_used.sum(), run, jnp.zeros_like(inputs))
    return outputs


def declare_experts(
    scope: Scope,
    hidden: int,
    size: int,
    count: int,
    names: tuple[str, str] = ("gate_up_proj", "down_proj"),
) -> Mlp:
    """Declares the experts, which are stored as three tensors each, or as two for them all.

    Args:
        names: The names of those two.
    """
    if scope.stored_shape(names[0]) is None and (scope.checkpoint or scope.formats):
        # With no checkpoint only the sizes matter, so one expert stands for all.
        distinct = count if scope.checkpoint else 1
        separate = [Mlp.declare(scope / index, hidden, size) for index in range(distinct)]
        stacked: Mlp = jax.tree.map(stack, *separate * (count // distinct))
        return each_part(stacked, Dense, lambda dense: dense_stack(dense.values, scope))
    fused = scope.tensor(names[0], count, 2 * size, hidden, split=1)
    gate, up = (select(fused, half, axis=1) for half in np.arange(2 * size).reshape(2, -1))
    down = scope.tensor(names[1], count, hidden, size, split=2)
    linears = [Linear(dense_stack(values, scope)) for values in (gate, up, down)]
    return Mlp(Projections.of(*linears[:2]), linears[2])


def dense_stack(values: Any, scope: Scope) -> Dense:
    return Dense(values).on(backend_for(scope.mesh), values.split - 1)
