"""Chooses the attention kernel that `auto` means on a GPU, and the order in which it sums."""

from collections.abc import Sequence

from ddtree_jax.errors import InputError
from ddtree_jax.ops import self_tests
from ddtree_jax.ops.attention.mask import TreeMask
from ddtree_jax.pallas.gpus import KERNELS, Gpu, current_gpu, interpreted_gpu, require_support
from ddtree_jax.pallas.tiling import NEAR, Sizes, Tiling, ceil_div, tiling_by_position

_CONTEXT = 4096

Heads = Sequence[tuple[int, int, int]]
"""The query heads, KV heads and head size of each kind of layer, with the target's first."""


def choose_for_gpu(gpu: Gpu, heads: Heads, nodes: int, dtype: str) -> str:
    """The name of the fastest working kernel, or else `xla`. Logs why any kernel was skipped."""
    tests, refusals = attention_self_tests(gpu, heads, nodes, dtype)
    if not tests:
        reason = refusals[0] if refusals else f"no attention kernel runs on the {gpu.name}"
        self_tests.say_once(f"using XLA: {reason}")
    self_tests.run_together(tests.values(), gpu)
    results = {kernel: self_tests.passed_result(test, gpu) for kernel, test in tests.items()}
    seconds = {kernel: result["seconds"] for kernel, result in results.items() if result}
    return min(seconds, key=seconds.__getitem__, default="xla")


def attention_self_tests(
    gpu: Gpu, heads: Heads, nodes: int, dtype: str
) -> tuple[dict[str, self_tests.SelfTest], list[InputError]]:
    """The self-test of each of the GPU's kernels that takes these heads, and why others do not."""
    tests, refusals = {}, []
    for kernel in (kernel for kernel, majors in KERNELS.items() if gpu.major in majors):
        try:
            require_support(kernel, gpu, max(size for *_, size in heads), dtype)
        except InputError as refusal:
            refusals.append(refusal)
            continue
        arguments = (kernel, _timed_shapes(heads[0], nodes), _checked_shapes(heads), dtype)
        function = f"{__package__}.kernel_check:try_kernel"
        tests[kernel] = self_tests.SelfTest(f"{kernel} attention", function, arguments)
    return tests, refusals


def same_bits_tiling(kernel: str, shape: Sizes, mask: TreeMask, dtype: str) -> Tiling | None:
    """The tiling that gives a token the same bits in any tree or batch, where that costs little.

    Its first use with these heads on a GPU starts a self-test. The interpreter needs none.
    """
    if not mask.is_chain and (mask.depth is None or mask.depth >= NEAR):
        return None
    gpu = current_gpu()
    tiling = tiling_by_position(kernel, shape, gpu or interpreted_gpu(kernel), mask.is_chain)
    if tiling is None or gpu is None:
        return tiling
    heads = (shape.heads, shape.kv_heads, shape.head_size)
    return tiling if self_tests.gpu_that_passes(same_bits_self_test(kernel, heads, dtype)) else None


def same_bits_self_test(
    kernel: str, heads: tuple[int, int, int], dtype: str
) -> self_tests.SelfTest:
    query_heads, kv_heads, size = heads
    arguments = (kernel, Sizes(1, query_heads, kv_heads, 64, _CONTEXT, size), dtype)
    function = f"{__package__}.kernel_check:try_same_bits"
    return self_tests.SelfTest(f"{kernel} same-bits attention", function, arguments)


def _timed_shapes(heads: tuple[int, int, int], nodes: int) -> tuple[Sizes, ...]:
    """The sizes of the target's verification pass, for one row and for a batch."""
    query_heads, kv_heads, size = heads
    # A power of two, so that nearby budgets share a self-test.
    nodes = 1 if nodes == 1 else 1 << max(nodes - 1, 15).bit_length()
    return tuple(Sizes(rows, query_heads, kv_heads, nodes, _CONTEXT, size) for rows in (1, 16))


def _checked_shapes(heads: Heads) -> tuple[Sizes, ...]:
    """Sizes that cover every tile the models can use.

    Other budgets and batch sizes change only the grid.
    """
    return tuple(
        Sizes(3, query_heads, kv_heads, few_or_many, _CONTEXT, size, window=3000)
        for query_heads, kv_heads, size in dict.fromkeys(map(tuple, heads))
        for few_or_many in (1, ceil_div(512 * kv_heads, query_heads) - 1)
    )
