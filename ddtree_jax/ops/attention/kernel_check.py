"""The self-test of a GPU attention kernel, which `ops.self_tests` runs in a separate process."""

import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddtree_jax.ops.attention import measure
from ddtree_jax.ops.attention.mask import KeyValues, TreeMask, pack_bits
from ddtree_jax.ops.attention.xla import xla_attention
from ddtree_jax.ops.self_tests import fault_in, wait_until_alone
from ddtree_jax.pallas.gpus import current_gpu, interpreted_gpu
from ddtree_jax.pallas.launch import run_kernel
from ddtree_jax.pallas.tiling import PAGE_SIZE, Sizes, Tiling, choose_tiling, tiling_by_position

_REPEATS = 8
# A layer's weights are about 12 times the square of its attention's width, at two bytes each. The
# rest of a layer is taken to last as long as reading them and launching four kernels.
_LAYER_BYTES, _LAUNCH_SECONDS = 24, 8e-6
_BYTES_A_SECOND = {9: 3.35e12, 10: 8e12, 12: 1.8e12}
_PRICE_OF_THE_SAME_BITS = 0.1


def _operands(shape: Sizes, dtype: str) -> measure.Operands:
    """Operands whose rows end inside a key block: a very long one, an empty one, and others."""
    lengths = [shape.capacity - 29, 0, *range(shape.capacity - 157, 0, -131)]
    return measure.in_pages(measure.random_operands(shape, dtype, lengths[: shape.rows]))


def _tilings(kernel: str, shape: Sizes) -> Iterator[Tiling]:
    """Two tilings to check: with split keys, as for few rows, and without, as for many.

    The second wraps around each ring buffer many times.
    """
    chosen = choose_tiling(kernel, shape, current_gpu() or interpreted_gpu(kernel))
    yield chosen._replace(splits=max(chosen.splits, 2))
    yield chosen._replace(splits=1)


def _check(attend: measure.Attend, operands: measure.Operands) -> tuple[float, bool]:
    """The relative error, and whether all repeats gave equal bits, which a race seldom allows."""
    first, *others = (np.asarray(attend(*operands)) for _ in range(_REPEATS))
    repeatable = all(other.tobytes() == first.tobytes() for other in others)
    return measure.relative_error(first, operands), repeatable


def _seconds(
    functions: Sequence[measure.Attend], problems: Sequence[measure.Operands]
) -> list[list[float]]:
    """Each function's time for each problem. All are compiled before any is timed."""
    stopwatches = [[measure.stopwatch_of(f, operands) for operands in problems] for f in functions]
    wait_until_alone()
    return [[stopwatch() for stopwatch in each] for each in stopwatches]


def try_kernel(
    kernel: str, timed: Sequence[Sequence[Any]], checked: Sequence[Sequence[Any]], dtype: str
) -> dict[str, Any]:
    """Runs the self-test. `timed` and `checked` list sizes, each as the fields of `Sizes`.

    The times are geometric means, and are measured only if every result was right.
    """
    attend = functools.partial(run_kernel, kernel=kernel)
    problems = [_operands(Sizes(*fields), dtype) for fields in timed]
    cases = [(attend, operands) for operands in problems]
    for shape in (Sizes(*fields) for fields in checked):
        operands = _operands(shape, dtype)
        cases += [(functools.partial(attend, tiling=t), operands) for t in _tilings(kernel, shape)]
    errors, repeatable = zip(*(_check(jax.jit(f), operands) for f, operands in cases), strict=True)
    result = {"error": max(errors), "repeatable": all(repeatable)}
    if not fault_in(result):
        result["seconds"], result["xla_seconds"] = map(
            statistics.geometric_mean, _seconds((attend, xla_attention), problems)
        )
    return result


def as_plain_steps(operands: measure.Operands, nodes: Sequence[int]) -> measure.Operands:
    """A batch with a row for each of some `nodes` of one tree, whose ancestors are committed."""
    query, own, context, mask = jax.tree.map(np.asarray, operands)
    visible, end = np.asarray(mask.visible_in_block())[0, 0], int(mask.end[0, 0])

    def committed(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        rows = old.repeat(len(nodes), axis=0)
        for row, node in zip(rows, nodes, strict=True):
            path = np.flatnonzero(visible[node])[:-1]
            row[:, end : end + len(path)] = new[0, :, 0][:, path]
        return rows

    def alone(x: np.ndarray) -> Any:
        return np.stack([x[0, :, :, node : node + 1] for node in nodes])

    ends = mask.positions[0, 0, nodes][:, None]
    bits = jnp.ones((len(nodes), 1, 1, 1), np.uint32)
    steps = TreeMask(0 * ends, ends, ends[..., None], bits, mask.window, depth=0)
    return alone(query), jax.tree.map(alone, own), jax.tree.map(committed, context, own), steps


def as_chain(operands: measure.Operands) -> measure.Operands:
    query, own, context, mask = operands
    nodes = jnp.arange(mask.positions.shape[-1])
    bits = jnp.broadcast_to(pack_bits(nodes[:, None] >= nodes), mask.bits.shape)
    chain = mask.replace(
        positions=mask.end[..., None] + nodes, bits=bits, depth=None, is_chain=True
    )
    return query, own, context, chain


def try_same_bits(kernel: str, fields: Sequence[Any], dtype: str) -> dict[str, Any]:
    """The self-test of the order by position, for a tree of one row with these `Sizes`.

    It is `repeatable` only if nodes have the bits of plain steps, and fails if it costs too much.
    """
    shape, gpu = Sizes(*fields), current_gpu() or interpreted_gpu(kernel)

    def attend(query: Any, own: KeyValues, context: KeyValues, mask: TreeMask) -> Any:
        tiling = tiling_by_position(kernel, Sizes.of(query, context, mask), gpu, mask.is_chain)
        return run_kernel(query, own, context, mask, kernel=kernel, tiling=tiling)

    tree = measure.random_operands(shape, dtype, [shape.capacity - 2 * PAGE_SIZE + 5])
    nodes, run = [0, shape.nodes // 2, shape.nodes - 1], jax.jit(attend)
    cases = [measure.in_pages(x) for x in (tree, as_plain_steps(tree, nodes), as_chain(tree))]
    errors, repeatable = zip(*(_check(run, operands) for operands in cases), strict=True)
    together, apart = (np.asarray(run(*operands)) for operands in cases[:2])
    is_same = together[0, :, 0, nodes].tobytes() == apart[:, :, 0, 0].tobytes()
    result = {"error": max(errors), "repeatable": all(repeatable) and is_same}
    if fault_in(result) or current_gpu() is None:
        return result
    weights = _LAYER_BYTES * (shape.heads * shape.head_size) ** 2
    rest = weights / _BYTES_A_SECOND[gpu.major] + _LAUNCH_SECONDS
    timed = (cases[0], measure.in_pages(as_plain_steps(tree, [0])))
    functions = (attend, functools.partial(run_kernel, kernel=kernel))
    ours, usual = (rest + statistics.mean(each) for each in _seconds(functions, timed))
    allowed = (1 + _PRICE_OF_THE_SAME_BITS) * usual
    return result | {"seconds": ours, "xla_seconds": allowed, "baseline": "it may in a layer"}
