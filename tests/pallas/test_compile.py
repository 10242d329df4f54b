"""What the interpreter cannot see: layouts, instructions, registers and memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from ddtree_jax.pallas import gpus
from ddtree_jax.pallas.tiling import Sizes
from tests.pallas.conditions import needs_compiler, needs_kernels, slow_without_gpu

pytestmark = pytest.mark.slow

QWEN3_8B = Sizes(rows=1, heads=32, kv_heads=8, nodes=64, capacity=32_768, head_size=128)
SHAPES = {
    "Qwen3-8B": [("bfloat16", QWEN3_8B)],
    "Qwen3.6": [("bfloat16", Sizes(1, 24, 4, 65, 32_768, 256))],
    "plain step": [("bfloat16", QWEN3_8B._replace(nodes=1))],
    "heads of 64": [("float16", Sizes(2, 14, 2, 257, 32_768, 64, window=4096))],
    "by position": [
        ("bfloat16", QWEN3_8B, {"depth": 15}),
        ("bfloat16", QWEN3_8B._replace(nodes=512), {"is_chain": True}),
    ],
    "wide": [
        ("bfloat16", Sizes(1, 64, 1, 16, 32_768, 576)),
        ("bfloat16", Sizes(1, 32, 4, 2, 32_768, 512)),
    ],
    "others": [
        ("bfloat16", QWEN3_8B._replace(nodes=2), {"depth": 0}),
        ("bfloat16", Sizes(1, 24, 4, 64, 32_768, 256, 1024), {"depth": 15}),
        ("bfloat16", Sizes(1, 16, 2, 16, 32_768, 192, value_size=128)),
        ("bfloat16", QWEN3_8B._replace(window=32_768)),
        ("bfloat16", QWEN3_8B._replace(nodes=65)),
        ("bfloat16", QWEN3_8B._replace(nodes=16, window=2048)),
        ("float16", QWEN3_8B._replace(rows=4, nodes=1025, capacity=131_072)),
        ("bfloat16", Sizes(1, 9, 3, 16, 32_768, 64)),
        ("bfloat16", Sizes(1, 16, 2, 1, 32_768, 256)),
    ],
}
USUAL = ["Qwen3-8B", "Qwen3.6", "plain step", "heads of 64", "by position"]
BUILDS = {
    ("B200", "sm100"): ("sm_100a", "tcgen05.mma"),
    ("RTX_PRO_6000", "sm120"): ("sm_120a", "mma.sync"),
    ("B200", "sm120"): ("sm_100a", "mma.sync"),
    ("H100", "sm90"): ("sm_90a", "wgmma.mma"),
    ("H100", "sm120"): ("sm_90a", "mma.sync"),
}


def run_absent(*arguments):
    """In a new process: the first architecture that a process compiles for sticks."""
    done = subprocess.run(
        [sys.executable, "-m", "tests.pallas.absent_gpu", *arguments],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@needs_compiler
@pytest.mark.parametrize(
    ("gpu", "kernel", "names"),
    [
        ("B200", "sm100", USUAL[:1]),
        ("RTX_PRO_6000", "sm120", USUAL[1:2]),
        ("H100", "sm90", USUAL[4:]),
        pytest.param("B200", "sm100", USUAL[1:], marks=slow_without_gpu),
        pytest.param("RTX_PRO_6000", "sm120", USUAL, marks=slow_without_gpu),
        pytest.param("H100", "sm90", USUAL[:4], marks=slow_without_gpu),
        pytest.param("H100", "sm120", ["wide"], marks=slow_without_gpu),
        pytest.param("B200", "sm120", ["wide"], marks=slow_without_gpu),
        pytest.param("H100", "sm120", USUAL, marks=slow_without_gpu),
        *(pytest.param(*build, ["others"], marks=slow_without_gpu) for build in BUILDS),
    ],
)
def test_each_kernel_compiles_to_a_cubin_that_fits(gpu, kernel, names):
    target, matmul = BUILDS[gpu, kernel]
    cases = [(*case, {})[:3] for name in names for case in SHAPES[name]]
    reports = run_absent(gpu, kernel, *(json.dumps([t, more, *shape]) for t, shape, more in cases))
    for (_, shape, _), report in zip(cases, reports, strict=True):
        print(gpu, shape, report)
        assert report["targets"] == [target]
        assert report["matmuls"] == [matmul]
        assert report["uses_tma"]
        assert report["shared_bytes"] + 2048 <= getattr(gpus, gpu).shared_bytes  # With barriers.
        assert report["tensor_memory_columns"] <= 512
        assert report["spilled_bytes"] == 0
        keys_bytes = 2 * shape.rows * shape.kv_heads * shape.capacity * shape.head_size
        assert report["temporary_bytes"] < keys_bytes, "the cache was copied"


@needs_compiler
@slow_without_gpu  # The ledger's test compiles it for an H100.
@pytest.mark.parametrize(("gpu", "kernel"), [("B200", "sm100"), ("RTX_PRO_6000", "sm120")])
def test_the_decode_loop_holds_the_kernel_and_never_calls_the_host(gpu, kernel):
    [report] = run_absent(gpu, kernel, "loop")
    assert report["named"]
    assert sum("mosaic_gpu" in call for call in report["custom_calls"]) >= 2  # Target and drafter.
    assert not [call for call in report["custom_calls"] if "callback" in call]


@needs_kernels
def test_a_sum_and_a_left_operand_keep_their_elements_in_the_same_registers():
    """The premise of sm120's renaming, which the interpreter skips and any compiler accepts."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def by_thread(layout, shape=(64, 64)):
        elements = np.arange(np.prod(shape))
        strides = np.array(layout.tiling.tile_strides((shape[1], 1))) * elements.itemsize
        tiled = np.lib.stride_tricks.as_strided(elements, layout.tiling.tile_shape(shape), strides)
        threads = (*layout.partitioned_warp_dims, *layout.partitioned_lane_dims)
        return np.moveaxis(tiled, threads, range(len(threads))).reshape(128, -1)

    sums, left = (
        by_thread(layout(jnp.bfloat16).to_mgpu())
        for layout in (plgpu.Layout.MMA_ACC, plgpu.Layout.MMA_LHS)
    )
    np.testing.assert_array_equal(sums, left)
    # PTX's m16n8k16: thread 0 holds rows 0 and 8 of columns 0 and 1, then of columns 8 and 9.
    assert left[0, :8].tolist() == [0, 1, 512, 513, 8, 9, 520, 521]
