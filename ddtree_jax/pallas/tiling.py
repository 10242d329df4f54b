"""Tile sizes and splits, as a function of the problem's shape and the GPU.

Words, here and in the kernels:

    queries    a KV head's query heads times the nodes: the rows of one matmul
    tile       the queries of one thread block, shared out among its computing warpgroups
    key block  the keys of one step of the online softmax
    split      a run of a tile's key blocks that has a thread block of its own
"""

from typing import TYPE_CHECKING, NamedTuple, Self

from jaxtyping import Array

from ddtree_jax.pallas.gpus import Gpu

if TYPE_CHECKING:
    from ddtree_jax.ops.attention.mask import KeyValues, TreeMask

PAGE_SIZE = 128
"""The positions in a page of a KV cache are a multiple of this, and so of every key block."""

NEAR = 32
"""In the order by position, this many of a query's last keys are summed one by one."""

_OPERAND_BYTES = 2
_WIDEST_SUM = 256  # Wider values are cut into slices, each with thread blocks of its own.
# An estimate: with more waves of thread blocks than this, the order by position costs over a tenth
# of a layer's time.
_MOST_WAVES_BY_POSITION = 8
_MOST_SPLITS_BY_POSITION = 16
_WIDTH_STEP = 64  # The 128 bytes that shared memory is swizzled by.
# Shared memory keeps a page each for the barriers, for reductions and for aligning the rest; sm100
# keeps one more for its decays.
_PAGE_BYTES, _RESERVED_PAGES = 1024, 3
_SM100_QUERIES = 128
_MOST_STAGES = 4
_BLOCK_OVERHEAD_KEYS = 256  # An estimate: starting and ending a thread block, as keys read.


class Sizes(NamedTuple):
    """The static sizes of one call, on one device."""

    rows: int
    heads: int
    kv_heads: int
    nodes: int
    capacity: int
    head_size: int
    window: int | None = None
    value_size: int | None = None  # If it is not the head size.

    @classmethod
    def of(cls, query: Array, context: "KeyValues", mask: "TreeMask") -> Self:
        rows, heads, _, nodes, head_size = query.shape
        (_, kv_heads, _, value_size), capacity = context.values.shape, mask.capacity(context)
        other = None if value_size == head_size else value_size
        return cls(rows, heads, kv_heads, nodes, capacity, head_size, mask.window, other)

    @property
    def queries(self) -> int:
        return self.heads // self.kv_heads * self.nodes


class Tiling(NamedTuple):
    """How a kernel divides its work.

    Attributes:
        queries: The queries of one computing warpgroup, which the matrix instruction fixes.
        warpgroups: How many warpgroups compute. They share the key blocks that one more warpgroup
            loads.
        keys: The keys in a key block.
        head_size, value_size: The sizes after padding. Values are no wider than keys.
        slices: How many runs of `value_size` channels the values have.
        by_position: Whether to sum in the order of `by_position.py`.
        stages: Key blocks held in shared memory. Fewer than two would deadlock.
        splits: Into how many splits each tile's key blocks are divided.
    """

    queries: int
    warpgroups: int
    keys: int
    head_size: int
    value_size: int
    stages: int
    splits: int
    slices: int = 1
    by_position: bool = False

    @property
    def tile(self) -> int:
        return self.queries * self.warpgroups

    @property
    def shared_bytes(self) -> int:
        rings = self.stages * self.keys * (self.head_size + self.value_size)
        pages = _RESERVED_PAGES + (self.queries == _SM100_QUERIES)
        tiles = self.tile * (self.head_size + self.value_size * (self.value_size < self.head_size))
        return (tiles + rings) * _OPERAND_BYTES + pages * _PAGE_BYTES


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def choose_tiling(kernel: str, shape: Sizes, gpu: Gpu) -> Tiling:
    """The largest tiles that spill no registers, in as many blocks as keep the GPU busy."""
    value_size = ceil_div(shape.value_size or shape.head_size, _WIDTH_STEP) * _WIDTH_STEP
    head_size = max(ceil_div(shape.head_size, _WIDTH_STEP) * _WIDTH_STEP, value_size)
    slices = ceil_div(value_size, _WIDEST_SUM)
    value_size = ceil_div(value_size, slices * _WIDTH_STEP) * _WIDTH_STEP
    queries = _SM100_QUERIES if kernel == "sm100" else 64

    # A second warpgroup halves the reads of the KV cache, and its softmax overlaps the first's
    # matmuls. With 1 or 3 warpgroups' worth of queries, too much of it would be padding; at the
    # widest head, two accumulators fit neither the registers nor tensor memory.
    paired = ceil_div(shape.queries, queries) not in (1, 3) and head_size <= 128

    # A second accumulator, or a wide one, leaves room for only half as many scores. Only for
    # an H100 does the compiler fit two with all their scores, which is a fifth faster there.
    keys = queries // 2 if (paired and gpu.major != 9) or head_size > 128 else queries
    if kernel == "sm90":
        keys = 128 if head_size <= 128 else 64

    tiling = Tiling(queries, 2 if paired else 1, keys, head_size, value_size, 0, 0, slices)
    return fill_gpu(tiling, shape, gpu)


def tiling_by_position(kernel: str, shape: Sizes, gpu: Gpu, is_chain: bool) -> Tiling | None:
    """A tiling whose key blocks and splits depend only on the heads and the GPU.

    It is None where that would cost too much: in a large batch of trees, or with very wide heads.
    """
    usual = choose_tiling(kernel, shape, gpu)
    keys = choose_tiling(kernel, shape._replace(nodes=1024), gpu).keys
    # As many splits as a large tree of one row would choose. A chain has tiles enough without any.
    enough = max(gpu.multiprocessors // (2 * shape.kv_heads), 1)
    splits = 1 if is_chain else min(1 << enough.bit_length() - 1, _MOST_SPLITS_BY_POSITION)
    blocks = shape.rows * shape.kv_heads * ceil_div(shape.queries, usual.tile) * splits
    is_costly = splits > 1 and blocks > _MOST_WAVES_BY_POSITION * gpu.multiprocessors
    if is_costly or usual.slices > 1:
        return None
    return fill_gpu(usual._replace(keys=keys), shape, gpu)._replace(splits=splits, by_position=True)


def fill_gpu(tiling: Tiling, shape: Sizes, gpu: Gpu) -> Tiling:
    """Sets `stages` to the most that fit, and `splits` to the number that should finish soonest."""
    tiling, keys = tiling._replace(stages=_MOST_STAGES), tiling.keys
    while tiling.shared_bytes > gpu.shared_bytes:
        tiling = tiling._replace(stages=tiling.stages - 1)

    tiles = shape.rows * shape.kv_heads * ceil_div(shape.queries, tiling.tile) * tiling.slices
    context = min(shape.capacity, shape.window or shape.capacity)
    key_blocks = ceil_div(context, keys) + ceil_div(shape.nodes, keys)

    def duration(splits: int) -> int:
        waves = ceil_div(tiles * splits, gpu.multiprocessors)
        return waves * (ceil_div(key_blocks, splits) * keys + _BLOCK_OVERHEAD_KEYS)

    # Past two waves the ragged last one matters less than the partial results to merge.
    most_splits = min(key_blocks, ceil_div(2 * gpu.multiprocessors, tiles))
    return tiling._replace(splits=min(range(1, most_splits + 1), key=duration))
