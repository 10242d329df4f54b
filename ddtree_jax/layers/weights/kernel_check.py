"""The self-test of the GPU matmul kernel, and random weights in each of its formats."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ddtree_jax.layers.weights import int4, mxfp4
from ddtree_jax.layers.weights.fp8 import Fp8
from ddtree_jax.layers.weights.nvfp4 import GROUP, Nvfp4
from ddtree_jax.layers.weights.packed import Packed
from ddtree_jax.layers.weights.weight import Chosen, Dense, Weight
from ddtree_jax.ops.attention.measure import median_seconds
from ddtree_jax.ops.matmul.fused import FusedOps, Heads
from ddtree_jax.ops.matmul.gpu_kernel import Kernel, kernel_for
from ddtree_jax.ops.matmul.layout import PackedWeight
from ddtree_jax.ops.matmul.xla import einsum, gpu_xla_matmul
from ddtree_jax.ops.mesh import DATA, MODEL
from ddtree_jax.ops.norm import Norm
from ddtree_jax.ops.self_tests import fault_in, wait_until_alone
from ddtree_jax.pallas import gpus
from ddtree_jax.pallas.matmul.formats import BLOCK_FP8, FORMATS
from ddtree_jax.pallas.matmul.tiling import TILES

Multiply = Callable[..., Array]

FUSIONS = ("none", "gated", "residual", "heads")
# Each tile of tokens, with the fused operations that it is checked with.
_CHECKS = ((2, "heads"), (16, "gated"), (24, "residual"), (64, "heads"), (200, "gated"))
_OUTPUTS, _FEW_OUTPUTS, _EXPERTS = 4096, 48, 4
_SINGLE_STEPS, _STACK_STEPS = 110, 18
_REPEATS, _THREADS = 4, 4
# Qwen3-8B's MLP is timed for a plain step, a tree and a chunk of a prompt.
_HIDDEN, _MLP_SIZE, _TIMED_LAYERS, _TIMED_TOKENS = 4096, 12_288, 8, (2, 64, 512)
# A prefill may take this much longer than in XLA, so that a token has the same bits in any batch.
_PRICE_OF_THE_SAME_BITS = 1.1
_PLAIN = FusedOps()


@functools.partial(jax.jit, static_argnums=(0, 1))
def random_weight(format: str, shape: tuple[int, ...], seed: int = 0) -> Weight:
    """A random weight in which every finite code occurs.

    `shape` may start with the number of matrices in a stack.
    """
    *stack, outputs, inputs = shape
    if stack:  # One at a time, as drawing takes several times the memory of the result.
        seeds = seed * shape[0] + jnp.arange(shape[0])
        stacked: Weight = lax.map(functools.partial(random_weight, format, shape[1:]), seeds)
        return stacked
    keys = iter(jax.random.split(jax.random.key(seed, impl="rbg")))  # Compiles fastest.

    def bytes_of(width: int) -> Array:
        return jax.random.bits(next(keys), (outputs, width), jnp.uint8)

    def fp8(bits: Array) -> Array:
        return jnp.where(bits & 127 == 127, 0, bits).view(jnp.float8_e4m3fn)

    def scales(width: int) -> Array:
        return jax.random.uniform(next(keys), (outputs, width), minval=1e-4, maxval=1e-3)

    match format:
        case "nvfp4":
            codes, factor = bytes_of(inputs // 2), jnp.float32(1e-4)
            return Nvfp4(codes, fp8(bytes_of(inputs // GROUP) & 127), factor)
        case "mxfp4":
            powers = (112 + bytes_of(inputs // mxfp4.GROUP) % 8).repeat(2, axis=1)
            return mxfp4.Mxfp4(bytes_of(inputs // 2), powers, inputs, mxfp4.KERNEL_GROUP)
        case "int4":
            words = bytes_of(inputs // 2).view(jnp.int32)
            return int4.Int4(words, (8 * scales(inputs // int4.KERNEL_GROUP)).astype(jnp.bfloat16))
        case "block-fp8":
            groups = inputs // BLOCK_FP8.step
            padded = groups + -groups % BLOCK_FP8.scale_steps
            return Fp8(fp8(bytes_of(inputs)), scales(padded), BLOCK_FP8.step)
        case "fp8":
            return Fp8(fp8(bytes_of(inputs)), scales(1), inputs)
        case "int8":
            arrays = bytes_of(inputs).view(jnp.int8), scales(1)[..., 0]
            return Packed(PackedWeight(*arrays, outputs, inputs, False), in_integers=False)
    return Dense((jax.random.normal(next(keys), shape) * inputs**-0.5).astype(jnp.bfloat16))


def random_inputs(tokens: int, inputs: int) -> Array:
    values = np.random.default_rng(0).standard_normal((tokens, inputs), np.float32)
    return jnp.asarray(values.astype(jnp.bfloat16))


def random_fusion(name: str, tokens: int, weight: Weight, head_size: int = 128) -> FusedOps:
    """One of `FUSIONS`: what a layer fuses into one of its matmuls, with random operands."""
    random, (outputs, inputs) = np.random.default_rng(1), weight.shape

    def normal(*shape: int) -> Array:
        return jnp.asarray(random.standard_normal(shape, np.float32).astype(jnp.bfloat16))

    def norm(size: int) -> Norm:
        return Norm(normal(size) / 4, 1e-6, offset=1.0)

    if name == "gated":
        return FusedOps(norm(inputs), gated=True)
    if name == "residual":
        return FusedOps(residual=normal(tokens, outputs))
    if name == "heads":
        norms, bias = (norm(inputs), norm(head_size), norm(head_size)), normal(outputs)
        angles, third = normal(tokens, head_size // 2).astype("f"), outputs // head_size // 3
        heads = Heads(jnp.cos(angles), jnp.sin(angles), *norms[1:], third, third, head_size)
        return FusedOps(norms[0], bias, heads=heads)
    return _PLAIN


def local_kernel() -> Kernel:
    """The kernel on this process's GPU, or else in the interpreter, with no self-test first."""
    mesh = jax.sharding.Mesh(np.array([[gpus.current_device()]]), (DATA, MODEL))
    if kernel := kernel_for(mesh):
        return Kernel(mesh, kernel.gpu)
    return Kernel(mesh, gpus.H100._replace(multiprocessors=1), interpreted=True)


def _result_type(fused: FusedOps) -> Any:
    return jnp.bfloat16 if jax.tree.leaves(fused) else jnp.float32


def through(kernel: Kernel) -> Multiply:
    """A matmul in the kernel. With fused operations its result is bfloat16, as in a layer."""

    def multiply(weight: Any, x: Array, fused: FusedOps = _PLAIN) -> Array:
        return kernel(x, weight.coded(), fused, _result_type(fused))

    return multiply


def through_xla(weight: Weight, x: Array, fused: FusedOps = _PLAIN) -> Array:
    return weight.replace(matmul=gpu_xla_matmul).apply(x, fused, _result_type(fused))


def _in_float32(weight: Weight, x: Array) -> Array:
    if isinstance(weight, Chosen):

        def one_tile(tile: tuple[Array, Array]) -> Array:
            matrix = jax.tree.map(lambda stacked: stacked[tile[0]], weight.stack)
            return jnp.where(tile[0] < 0, 0, _in_float32(matrix, tile[1]))

        tiles = x.reshape(len(weight.numbers), -1, x.shape[-1])
        return lax.map(one_tile, (weight.numbers, tiles)).reshape(len(x), -1)
    return einsum("ti,oi->to", x, weight.matrix(jnp.float32))


# Autotuning the reference would take longer than all the rest of the self-test.
@functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})
def _reference(weight: Weight, x: Array, fused: FusedOps) -> Array:
    return fused.finish(_in_float32(weight, fused.start(x.astype(jnp.float32))), jnp.float32)


def relative_error(output: Any, weight: Weight, x: Array, fused: FusedOps = _PLAIN) -> float:
    """The largest difference from a float32 result, over its size plus the RMS of all results."""
    found, expected = np.asarray(output, np.float32), np.asarray(_reference(weight, x, fused))
    usual = np.sqrt(np.mean(expected[expected != 0] ** 2))
    worst = float((np.abs(found - expected) / (np.abs(expected) + usual)).max())
    return worst if np.isfinite(worst) else np.inf


def mlps(multiply: Multiply, up: Weight, down: Weight, norm: Norm, x: Array) -> Array:
    """Several MLP layers in a row, as the kernel is timed. Their weights are far larger than L2."""
    for _ in range(_TIMED_LAYERS):
        x = multiply(down, multiply(up, x, FusedOps(norm, gated=True)), FusedOps(residual=x))
    return x


def _threads() -> ThreadPoolExecutor:
    """Threads to compile in. JAX's default device is a setting of each thread."""
    on_device = functools.partial(jax.default_device, gpus.current_device())
    return ThreadPoolExecutor(_THREADS, initializer=lambda: on_device().__enter__())


def _timings(format: str, kernel: Kernel) -> dict[str, Any]:
    """Times the kernel against XLA, and returns the settings of `Kernel` that follow from that.

    Dependent launch is kept if it is faster and changes no bit.
    """
    sizes = ((2 * _MLP_SIZE, _HIDDEN), (_HIDDEN, _MLP_SIZE))
    weights = [random_weight(format, shape) for shape in sizes]
    norm, (step, tree, chunk) = Norm(jnp.ones(_HIDDEN, jnp.bfloat16), 1e-6), _TIMED_TOKENS
    ways = {"alone": through(kernel), "xla": through_xla}
    ways["overlap"] = through(dataclasses.replace(kernel, overlap=True))

    def compiled(case: tuple[str, int]) -> Callable[[], Array]:
        operands = (*weights, norm, random_inputs(case[1], _HIDDEN))
        program = jax.jit(functools.partial(mlps, ways[case[0]])).lower(*operands).compile()
        return functools.partial(program, *operands)

    cases = [(way, tokens) for way in ways for tokens in _TIMED_TOKENS]
    with _threads() as pool:
        runs = dict(zip(cases, pool.map(compiled, cases), strict=True))
    has_same_bits = all(
        np.asarray(runs["overlap", tokens]()).tobytes()
        == np.asarray(runs["alone", tokens]()).tobytes()
        for tokens in _REPEATS * _TIMED_TOKENS
    )
    wait_until_alone()
    seconds = {case: median_seconds(run, jax.block_until_ready) for case, run in runs.items()}
    overlap = has_same_bits and seconds["overlap", step] < seconds["alone", step]
    ours = {tokens: seconds["overlap" if overlap else "alone", tokens] for tokens in _TIMED_TOKENS}
    most_tokens = kernel.most_tokens
    if ours[chunk] > _PRICE_OF_THE_SAME_BITS * seconds["xla", chunk]:
        most_tokens = chunk // 2
    if any(ours[tokens] > seconds["xla", tokens] for tokens in (step, tree)):
        most_tokens = 0
    times = {"step": ours[step], "xla_step": seconds["xla", step]}
    every = {f"{way}, {tokens} tokens": each for (way, tokens), each in seconds.items()}
    return {"most_tokens": most_tokens, "overlap": overlap, **times, "timings": every}


def try_kernel(format: str) -> dict[str, Any]:
    """Runs the self-test: every tile size, on a matrix and on a stack of experts; then timings.

    A kernel that is right but slower than XLA still serves experts, which XLA would copy.
    """
    kernel, step = dataclasses.replace(local_kernel(), overlap=False), FORMATS[format].step
    multiply = jax.jit(through(kernel))
    # Each thread block wraps around its ring buffer more than twice.
    single = random_weight(format, (_OUTPUTS, _SINGLE_STEPS * step))
    stack = random_weight(format, (_EXPERTS, _OUTPUTS // 4 + 8, _STACK_STEPS * step))
    numbers = jnp.array([2, 2, -1, 0, 3, 1, -1, 3] * 4)
    cases = [(single, tokens, random_fusion(name, tokens, single)) for tokens, name in _CHECKS]
    cases += [(random_weight(format, (_FEW_OUTPUTS, _STACK_STEPS * step)), 3, _PLAIN)]
    cases += [(Chosen(stack, numbers), len(numbers) * size, _PLAIN) for size in TILES]

    def check(weight: Weight, tokens: int, fused: FusedOps) -> tuple[float, bool]:
        x = random_inputs(tokens, weight.shape[1])
        first, *others = (np.asarray(multiply(weight, x, fused)) for _ in range(_REPEATS))
        repeatable = all(np.array_equal(first, other) for other in others)
        return relative_error(first, weight, x, fused), repeatable

    with _threads() as pool:
        errors, repeatable = zip(*pool.map(lambda case: check(*case), cases), strict=True)
    result = {"error": max(errors), "repeatable": all(repeatable)}
    return result if fault_in(result) else result | _timings(format, kernel)
