"""The matmul kernel against float32 matmuls: on a GPU if there is one, or else interpreted."""

import dataclasses
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ddtree_jax.layers.weights import kernel_check
from ddtree_jax.layers.weights.weight import Chosen
from ddtree_jax.ops.matmul.fused import FusedOps
from ddtree_jax.ops.self_tests import MOST_ERROR
from ddtree_jax.pallas import gpus
from ddtree_jax.pallas.matmul.formats import FORMATS, Codes
from ddtree_jax.pallas.matmul.tiling import TILES, Tiling, for_matrix, for_stack
from ddtree_jax.pallas.worker import call_in_worker
from tests.pallas.conditions import GPU, needs_kernels, needs_no_gpu, slow_without_gpu

pytestmark = [pytest.mark.slow, needs_kernels]
GPUS = [gpus.H100, gpus.B200, gpus.RTX_PRO_6000]


DECODED = {name: format for name, format in FORMATS.items() if format.decode}
on_each_gpu = pytest.mark.parametrize("gpu", [GPU] if GPU else GPUS, ids=lambda gpu: gpu.name)


def multiply(weight, x, *fused, gpu=gpus.H100):
    """The interpreter imitates `gpu`, with four multiprocessors, so that it splits small sums."""
    kernel = kernel_check.local_kernel()
    if kernel.interpreted:
        kernel = dataclasses.replace(kernel, gpu=gpu._replace(multiprocessors=4))
    return jax.jit(kernel_check.through(kernel))(weight, x, *fused)


def quick_only(*cases, quick):
    return [pytest.param(*case, marks=() if case in quick else slow_without_gpu) for case in cases]


def decoded(format, codes, scales=0):
    """One word of each row, through the decoder alone. The weights come back in stored order."""
    from ddtree_jax.pallas.matmul.interpreted import _fma

    pairs = jnp.stack(FORMATS[format].decode(codes.view(np.int32), 0, scales, _fma), -1)
    halves = np.asarray(pairs).view(jnp.bfloat16).reshape(len(codes), -1, 2)
    return halves.swapaxes(1, 2).reshape(len(codes), -1).astype(np.float64) * FORMATS[format].gain


def test_every_fp8_byte_is_decoded_exactly_in_every_place():
    codes = (np.arange(256)[:, None] + [0, 67, 130, 201]).astype(np.uint8)
    expected = codes.view(jnp.float8_e4m3fn).astype(np.float64)
    is_number = np.isfinite(expected)
    np.testing.assert_array_equal(decoded("fp8", jnp.array(codes))[is_number], expected[is_number])


def test_every_nvfp4_code_is_decoded_exactly_with_every_scale():
    scales, first = (x.ravel() for x in np.meshgrid(np.arange(127), np.arange(16)))
    nibbles = (first[:, None] + 3 * np.arange(8)) % 16
    codes = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).astype(np.uint8)
    values = nibbles.astype(np.uint8).view(jnp.float4_e2m1fn).astype(np.float64)
    expected = values * scales.astype(np.uint8).view(jnp.float8_e4m3fn).astype(np.float64)[:, None]
    found = decoded("nvfp4", jnp.array(codes), jnp.array(scales)[:, None])
    np.testing.assert_array_equal(found, expected)


def test_every_mxfp4_and_int4_code_is_decoded_with_at_most_one_rounding():
    powers, first = (x.ravel() for x in np.meshgrid(np.arange(20, 240), np.arange(16)))
    nibbles = (first[:, None] + 3 * np.arange(8)) % 16
    codes = jnp.array((nibbles[:, ::2] | nibbles[:, 1::2] << 4).astype(np.uint8))
    values = nibbles.astype(np.uint8).view(jnp.float4_e2m1fn).astype(np.float64)
    found = decoded("mxfp4", codes, jnp.array(powers)[:, None])
    np.testing.assert_array_equal(found, values * 2.0 ** (powers[:, None] - 127))

    scales = np.random.default_rng(0).standard_normal((len(codes), 1)).astype(jnp.bfloat16)
    found = decoded("int4", codes, jnp.array(scales.view(np.uint16), jnp.int32))
    np.testing.assert_array_equal(found, ((nibbles - 8) * scales.astype("f")).astype(scales.dtype))


def test_a_block_scale_costs_only_one_rounding():
    rng = np.random.default_rng(0)
    codes = rng.integers(127, size=(4096, 4), dtype=np.uint8)
    scales = (rng.choice([-1, 1], (4096, 1)) * np.exp(rng.uniform(-20, 20, (4096, 1)))).astype("f")
    found = decoded("block-fp8", jnp.array(codes), jnp.array(scales.view(np.int32)))
    np.testing.assert_allclose(found, codes.view(jnp.float8_e4m3fn) * scales, rtol=2**-8 + 2**-14)


@on_each_gpu
@pytest.mark.parametrize("format", quick_only(*zip(FORMATS), quick=[("block-fp8",)]))
def test_a_matrix(format, gpu):
    weight = kernel_check.random_weight(format, (72, 7 * FORMATS[format].step))
    x = kernel_check.random_inputs(3, weight.shape[1])
    most = MOST_ERROR / 2 if format in ("block-fp8", "int4") else 1e-4  # They round their weights.
    assert kernel_check.relative_error(multiply(weight, x, gpu=gpu), weight, x) < most


FUSED = [
    ("bfloat16", "heads", 384, 128, gpus.H100),
    ("int8", "gated", 256, 0, gpus.B200),
    ("bfloat16", "residual", 136, 0, gpus.RTX_PRO_6000),
    ("bfloat16", "heads", 192, 64, gpus.B200),
    ("nvfp4", "gated", 128, 0, gpus.RTX_PRO_6000),
    ("fp8", "heads", 384, 128, gpus.B200),
    ("int8", "residual", 72, 0, gpus.H100),
    ("int8", "gated", 80, 0, gpus.H100),  # XLA does these two epilogues.
    ("int8", "heads", 96, 32, gpus.RTX_PRO_6000),
]


@pytest.mark.parametrize(
    ("format", "fusion", "outputs", "head_size", "gpu"), quick_only(*FUSED, quick=FUSED[:3])
)
def test_fused_operations(format, fusion, outputs, head_size, gpu):
    weight = kernel_check.random_weight(format, (outputs, 9 * FORMATS[format].step))
    x = 5 * kernel_check.random_inputs(21, weight.shape[1])
    fused = kernel_check.random_fusion(fusion, len(x), weight, head_size)
    found = multiply(weight, x, fused, gpu=gpu)
    assert kernel_check.relative_error(found, weight, x, fused) < MOST_ERROR * 2 / 3


@on_each_gpu
@pytest.mark.parametrize("format", quick_only(*zip(FORMATS), quick=[("int8",)]))
def test_a_stack(format, gpu):
    stack = kernel_check.random_weight(format, (3, 16, 2 * FORMATS[format].step))
    weight, x = (
        Chosen(stack, jnp.array([2, -1, 0])),
        kernel_check.random_inputs(48, stack.shape[-1]),
    )
    assert kernel_check.relative_error(multiply(weight, x, gpu=gpu), weight, x) < MOST_ERROR / 2


@pytest.mark.parametrize("format", quick_only(("bfloat16",), ("nvfp4",), quick=[("bfloat16",)]))
def test_a_token_has_the_same_bits_in_any_company(format):
    weight = kernel_check.random_weight(format, (128, 9 * FORMATS[format].step))
    x = kernel_check.random_inputs(40, weight.shape[1])
    # The result stays in float32, where any other order of a sum would show.
    norm = kernel_check.random_fusion("gated", 0, weight).norm if format == "bfloat16" else None
    kernel = kernel_check.local_kernel()
    if kernel.interpreted:
        kernel = dataclasses.replace(kernel, gpu=gpus.H100._replace(multiprocessors=4))
    run = jax.jit(lambda x: kernel(x, weight.coded(), FusedOps(norm, gated=True), jnp.float32))
    np.testing.assert_array_equal(run(x[-3:]), run(x)[-3:])


def by_thread(layout, shape):
    """The flat index of each element in each thread's registers, in their order."""
    layout, elements = layout.to_mgpu(), np.arange(np.prod(shape))
    strides = np.array(layout.tiling.tile_strides((shape[1], 1))) * elements.itemsize
    tiled = np.lib.stride_tricks.as_strided(elements, layout.tiling.tile_shape(shape), strides)
    threads = (*layout.partitioned_warp_dims, *layout.partitioned_lane_dims)
    return np.moveaxis(tiled, threads, range(len(threads))).reshape(128, -1)


@pytest.mark.parametrize("instruction", ["mma", "wgmma", "tcgen05"])
@pytest.mark.parametrize("format", DECODED.values(), ids=DECODED)
def test_a_thread_decodes_the_weights_that_its_registers_stand_for(format, instruction):
    """The premise of `registers`, which the interpreter skips and any compiler accepts."""
    from ddtree_jax.pallas.matmul import in_registers, in_tensor_memory, kernel, registers

    has_whole_row = instruction == "tcgen05"
    rows, shares = (128, 4) if has_whole_row else (64, 2)
    left = (
        in_tensor_memory.ROW_PER_THREAD if has_whole_row else in_registers.layouts(instruction)[0]
    )
    values, scales = jax.eval_shape(
        lambda: kernel_check.random_weight(format.name, (rows, format.step)).coded().codes
    )
    first = by_thread(registers._as_loaded(values, 128, left), values.shape)
    per_element = format.step // values.shape[1]
    held = (first[..., None] * per_element + np.arange(per_element)).reshape(128, shares, 8, 2, -1)
    # From share, word, half and pair, to the order in which `decoded` lists the pairs.
    in_registers = held.transpose((0, 1, 2, 4, 3) if has_whole_row else (0, 2, 4, 1, 3))

    row, column = np.divmod(by_thread(left, (rows, format.step)), format.step)
    [order] = kernel.in_decoded_order(np.arange(format.step)[None], format, instruction)
    np.testing.assert_array_equal(in_registers.reshape(128, -1), row * format.step + order[column])
    if scales is not None:  # Each share has its own word of its row's scales.
        layout = registers._as_loaded(scales, 16, left)
        first = by_thread(layout, scales.shape).reshape(128, shares, -1)[..., 0]
        words = 4 * row[:, [0, 2]] + np.arange(128)[:, None] % 4
        words = 4 * row[:, :1] + np.arange(4) if has_whole_row else words
        np.testing.assert_array_equal(first * scales.dtype.itemsize, 4 * words)


def multiply_without(instruction, dropped):
    """For the worker. A cluster of two shares eleven steps, through two stages each."""
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call as interpreter
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from ddtree_jax.pallas.matmul.kernel import kernel_matmul

    wait, waits = plgpu.barrier_wait, []

    def wait_unless_dropped(barrier):
        caller = sys._getframe(1)
        if (place := (caller.f_code.co_filename, caller.f_lineno)) not in waits:
            waits.append(place)
        if waits.index(place) != dropped:
            wait(barrier)

    weight, x = (
        kernel_check.random_weight("int8", (128, 1408)),
        kernel_check.random_inputs(32, 1408),
    )
    fused = kernel_check.random_fusion("residual", len(x), weight)
    fused = fused.replace(norm=kernel_check.random_fusion("gated", 0, weight).norm)
    matmul = functools.partial(
        kernel_matmul,
        dtype=jnp.bfloat16,
        format=FORMATS["int8"],
        tiling=Tiling(tokens=32, splits=2, stages=2, instruction=instruction),
        interpret=plgpu.InterpretGPUParams(detect_races=True),
    )
    interpreter.reset_gpu_interpret_mode_state()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plgpu, "barrier_wait", wait_unless_dropped)
        values, scales = weight.stored.values[None], weight.stored.scales[None]
        found = jax.jit(matmul)(x, Codes(values), scales, None, fused)
    error = kernel_check.relative_error(found, weight, x, fused)
    if interpreter.get_races().races_found:  # jax 0.11.2 only records it.
        raise RuntimeError("RACE DETECTED")
    return len(waits), error


WAITS = {"mma": 5, "tcgen05": 7}


@needs_no_gpu
@pytest.mark.parametrize("instruction", WAITS)
def test_a_cluster_that_reuses_its_stages_has_no_race(instruction):
    waits, error = call_in_worker(multiply_without, instruction, None)
    assert waits == WAITS[instruction]
    assert error < MOST_ERROR / 2


@needs_no_gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("instruction", "wait"), [(name, n) for name, count in WAITS.items() for n in range(count)]
)
def test_a_missing_wait_is_noticed(instruction, wait):
    with pytest.raises(RuntimeError, match=r"RACE DETECTED|(?i:barrier)"):
        call_in_worker(multiply_without, instruction, wait)


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)
def test_tilings_fit_the_gpu_and_split_sums_alike_for_any_number_of_tokens(gpu):
    for format in FORMATS.values():
        for outputs, inputs in [(48, 5120), (34_816, 5120), (5120, 17_408), (2048, 256)]:
            single = [for_matrix(format, n, outputs, inputs, gpu) for n in (1, 9, 64, 65, 1024)]
            stacked = [for_stack(format, size, gpu) for size in TILES]
            assert len({tiling.splits for tiling in single}) == 1
            assert single[0].splits <= inputs // format.step
            assert {tiling.splits for tiling in stacked} == {1}
            for tiling in single + stacked:
                assert tiling.stages * tiling.stage_bytes(format) + 20_480 <= gpu.shared_bytes
                assert tiling.stages >= 2


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)
def test_the_self_test_goes_round_every_ring_more_than_twice_with_every_tile(gpu):
    for format in FORMATS.values():
        sizes = (kernel_check._OUTPUTS, kernel_check._SINGLE_STEPS * format.step)
        single = [for_matrix(format, n, *sizes, gpu) for n, _ in kernel_check._CHECKS]
        assert all(kernel_check._SINGLE_STEPS // x.splits > 2 * x.stages for x in single)
        assert all(x.splits > 1 for x in single)
        assert all(2 * for_stack(format, n, gpu).stages < kernel_check._STACK_STEPS for n in TILES)
        in_use = {for_matrix(format, n, *sizes, gpu).tokens for n in range(1, 300)}
        assert {tiling.tokens for tiling in single} == in_use
