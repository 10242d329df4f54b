"""Attention over each node's last `NEAR` positions, one key after another in their order.

It runs in the merge kernel, where eight threads share a node. They gather its keys from wherever
they lie: in the context, or among the node's ancestors. So a node and a plain step at the same
position do the same arithmetic.
"""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxtyping import Array

from ddtree_jax.pallas.pieces import TOKENS, by_token
from ddtree_jax.pallas.schedule import for_queries
from ddtree_jax.pallas.softmax import NO_PEAK, across
from ddtree_jax.pallas.tiling import NEAR

if TYPE_CHECKING:
    from ddtree_jax.ops.attention.mask import KeyValues, TreeMask

WIDTH = 64
LAYOUT = by_token(WIDTH)
_AT_ONCE = 8  # keys, whose loads are in flight together
# jax 0.11.2 has no such option, and does not ask for it.
_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


class Near(NamedTuple):
    """The operands: arrays outside the kernel, references inside it.

    Attributes:
        query, own, context: As the attention kernel has them, `[heads, vectors, width]`.
        sources: For each node, as `[rows, NEAR, nodes]`, the keys that it sees, oldest first: a
            position of the context; or `-2 - n` for the node `n`; or -1 for none.
    """

    query: Any
    own: "KeyValues"
    context: "KeyValues"
    page_table: Any
    end: Any
    sources: Any

    @classmethod
    def of(cls, query: Array, own: "KeyValues", context: "KeyValues", mask: "TreeMask") -> Self:
        positions = mask.positions + jnp.arange(1 - NEAR, 1)[:, None]
        ancestors = mask.ancestors(NEAR)[:, ::-1]
        sources = jnp.where(positions < mask.end[..., None], positions, -2 - ancestors)
        sources = jnp.where(positions >= mask.first_visible(), sources, -1).astype(jnp.int32)
        padding = [(0, 0), (0, 0), (0, -sources.shape[-1] % TOKENS)]
        sources = jnp.pad(sources, padding, constant_values=-1)
        return cls(query, own, context, mask.page_table(), mask.end.astype(jnp.int32), sources)


def attend_to_near(
    near: Near, row: Array, kv_head: Array, query: Array, node: Array, scale: float, gather: Any
) -> tuple[Array, list[Array]]:
    """Attends for 16 nodes of one head, from `node` on, whose first is that KV head's `query`.

    Returns:
        The log of each softmax's total, in base 2, and the normalised outputs in runs of `WIDTH`.
    """
    kv_heads = near.query.shape[0] // near.end.shape[0]
    head, page_size = row * kv_heads + kv_head, near.context.keys.shape[1]
    key_runs, value_runs = (range(0, x.shape[2], WIDTH) for x in (near.own.keys, near.own.values))

    def first_vector(position: Array) -> Array:
        page = near.page_table[row, lax.div(jnp.maximum(position, 0), page_size)]
        page = jnp.minimum(jnp.maximum(page, 0), near.context.keys.shape[0] // kv_heads - 1)
        return (page * kv_heads + kv_head) * page_size

    # The positions in question lie in the context's last page, or in the one before.
    last = jnp.maximum(near.end[row, 0] - 1, 0)
    edge = last - lax.rem(last, page_size)
    in_last, in_earlier = first_vector(edge) - edge, first_vector(edge - 1) - edge + page_size

    number = plgpu.broadcasted_iota(jnp.int32, (TOKENS,), 0, layout=LAYOUT.reduce(1))
    mine = head * near.query.shape[1] + jnp.minimum(query + number, near.query.shape[1] - 1)
    queries = [gather(near.query, near.query, mine, column) for column in key_runs]

    def add(carry: tuple[Array, Array, list[Array]], source: Array) -> tuple[Any, ...]:
        (peak, total, sums), is_seen = carry, source != -1
        # Where a node sees nothing, it reads the first node, and ignores it.
        ancestor = -1 - (head * near.own.keys.shape[1] + jnp.maximum(-2 - source, 0))
        vector = jnp.where(source < edge, source + in_earlier, source + in_last)
        vector = jnp.where(source < 0, ancestor, vector)
        keys = (gather(near.context.keys, near.own.keys, vector, column) for column in key_runs)
        products = functools.reduce(jnp.add, map(jnp.multiply, queries, keys))
        score = jnp.where(is_seen, products.sum(axis=1) * scale, -jnp.inf)
        higher = jnp.maximum(peak, score)
        weight, decay = jnp.exp2(score - higher), jnp.exp2(peak - higher)
        values = (gather(near.context.values, near.own.values, vector, c) for c in value_runs)
        sums = [
            before * across(decay, WIDTH) + value * across(weight, WIDTH)
            for before, value in zip(sums, values, strict=True)
        ]
        return higher, total * decay + weight, sums

    def add_several(turn: Array, carry: Any) -> Any:
        places = (
            near.sources.at[row, turn * _AT_ONCE + n, pl.ds(node, TOKENS)] for n in range(_AT_ONCE)
        )
        return functools.reduce(add, [for_queries(place, LAYOUT) for place in places], carry)

    zero = plgpu.layout_cast(jnp.zeros(TOKENS, jnp.float32), LAYOUT.reduce(1))
    zeros = [plgpu.layout_cast(jnp.zeros((TOKENS, WIDTH), jnp.float32), LAYOUT)] * len(value_runs)
    peak, total, sums = lax.fori_loop(
        0, NEAR // _AT_ONCE, add_several, (zero + NO_PEAK, zero, zeros)
    )
    total = jnp.maximum(total, 1)  # It is less only if the node sees nothing.
    return peak + jnp.log2(total), [each * across(1 / total, WIDTH) for each in sums]


def gather_in_threads(one: Any, other: Any, vector: Array, column: int) -> Array:
    """For each of 16 nodes, `WIDTH` channels of a vector: of `one`, or if negative of `other`.

    Vectors are numbered through all heads, and -1 is the first of `other`. Pallas has no gather
    that gives each thread an address of its own.
    """
    result = plgpu.ShapeDtypeStruct((TOKENS, WIDTH), one.dtype, layout=LAYOUT)

    @plgpu.inline_mgpu(arg_types=(_READ_ONLY, _READ_ONLY, LAYOUT.reduce(1)), return_type=result)
    def load(_: Any, one: Any, other: Any, vector: Any) -> Any:
        arith, long = mgpu.utils.arith, ir.IntegerType.get_signless(64)
        element, width = one.type.element_type, one.type.shape[-1]
        numbers: list[Any] = []
        vector.foreach(lambda value, _: numbers.append(value))
        [number] = numbers
        is_other = arith.cmpi(arith.CmpIPredicate.slt, number, mgpu.c(0, number.type))
        start = arith.select(is_other, *map(mgpu.utils.memref_ptr, (other, one)))
        number = arith.select(is_other, arith.subi(mgpu.c(-1, number.type), number), number)
        lane = arith.extui(long, arith.remui(mgpu.thread_idx(), mgpu.c(8, number.type)))
        offset = arith.addi(
            arith.muli(arith.extui(long, number), mgpu.c(width, long)),
            arith.addi(arith.muli(lane, mgpu.c(WIDTH // 8, long)), mgpu.c(column, long)),
        )
        address = mgpu.utils.getelementptr(start, [offset], element)
        loaded = mgpu.utils.llvm.load(
            ir.VectorType.get((WIDTH // 8,), element), address, alignment=16
        )
        layout = LAYOUT.to_mgpu()
        registers = np.full(layout.registers_shape(result.shape), loaded, object)
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return load(one, other, vector).astype(jnp.float32)


def gather_in_interpreter(one: Any, other: Any, vector: Array, column: int) -> Array:
    def taken(ref: Any, index: Array) -> Array:
        return ref[:, :, pl.ds(column, WIDTH)].reshape(-1, WIDTH).take(index, axis=0, mode="fill")

    picked = jnp.where(vector[:, None] < 0, taken(other, -1 - vector), taken(one, vector))
    return picked.astype(jnp.float32)
