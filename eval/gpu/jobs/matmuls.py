"""The jobs that time the matmul kernel and XLA on the matrices of published models.

A time is that of one call in a chain of layers, each with its own copy of the weight. For FP8 and
4-bit weights it includes a small launch that reorders the inputs, which a model merges with a norm.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ddtree_jax.layers.experts import dispatch, kernel_tile
from ddtree_jax.layers.weights import kernel_check
from ddtree_jax.layers.weights.weight import Chosen, Weight
from ddtree_jax.ops.matmul.xla import gpu_xla_matmul
from eval.gpu.results import Record
from eval.gpu.timing import lowered, seconds_per_call, verdict
from eval.gpu.worker import Case, Measure, Setup

_COPIES = 8  # Together far larger than L2.
_LEAST_CHAIN_BYTES = 2**32  # Less might be read faster than the host can make its calls.
_MOST_LINKS = 48
_CHOSEN = 8
# XLA autotunes its matmuls in these formats. It converts any other weight first, and then calls
# cuBLAS.
_FUSED_BY_XLA = ("bfloat16", "fp8", "int8")
_CUBLAS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Matrix(NamedTuple):
    """A weight to multiply by. A shape of three sizes is a stack of experts."""

    name: str
    format: str
    shape: tuple[int, ...]
    tokens: tuple[int, ...] = (1, 64)


_ALL = (1, 16, 64, 256)
_UP, _DOWN = (34_816, 5120), (5120, 17_408)
MATRICES = {
    "dense": [
        Matrix("Qwen3-8B gate and up", "bfloat16", (24_576, 4096), _ALL),
        Matrix("Qwen3-8B down", "bfloat16", (4096, 12_288)),
        Matrix("Qwen3-8B q, k and v", "bfloat16", (6144, 4096)),
    ],
    "experts": [
        Matrix("Qwen3-30B-A3B gate and up", "bfloat16", (128, 1536, 2048), _ALL),
        Matrix("Qwen3-30B-A3B down", "bfloat16", (128, 2048, 768)),
        Matrix("Qwen3-30B-A3B gate and up", "nvfp4", (128, 1536, 2048)),
    ],
    "nvfp4": [
        Matrix("Qwen3.6-27B gate and up", "nvfp4", _UP, _ALL),
        Matrix("Qwen3.6-27B down", "nvfp4", _DOWN),
    ],
    "8-bit": [
        Matrix("Qwen3.6-27B gate and up", "block-fp8", _UP, _ALL),
        Matrix("Qwen3.6-27B down", "block-fp8", _DOWN),
        Matrix("Qwen3.6-27B gate and up", "fp8", _UP),
        Matrix("Qwen3.6-27B gate and up", "int8", _UP),
    ],
}


def _matrices(setup: Setup, kind: str) -> list[Matrix]:
    if not setup.rehearsal:
        return MATRICES[kind]
    first = MATRICES[kind][0]
    return [Matrix("tiny", first.format, (8, 8, 64) if kind == "experts" else (64, 256), (1,))]


def formats(setup: Setup) -> list[str]:
    return list({matrix.format: None for kind in MATRICES for matrix in _matrices(setup, kind)})


def cases(setup: Setup, kind: str) -> Iterator[Case]:
    for matrix in _matrices(setup, kind):
        ways = ["kernel", "xla"] if f"{matrix.format} matmul" in setup.probes else ["xla"]
        for tokens in matrix.tokens:
            for way in ways:
                name = f"{matrix.name}, {matrix.format}, {tokens} token(s), {way}"
                yield Case(name, functools.partial(prepare, setup, matrix, tokens, way), seconds=20)


def _operands(matrix: Matrix, tokens: int, copies: int) -> tuple[list[Weight], jax.Array]:
    """Random weights and inputs. With experts, tokens are routed at random and then dispatched."""
    weights = [
        kernel_check.random_weight(matrix.format, matrix.shape, seed).replace(matmul=gpu_xla_matmul)
        for seed in range(copies)
    ]
    x = kernel_check.random_inputs(tokens, matrix.shape[-1])
    if len(matrix.shape) == 2:
        return weights, x
    count = matrix.shape[0]
    chosen = np.random.default_rng(0).random((tokens, count)).argsort(1)[:, :_CHOSEN]
    numbers, tiles, _ = _dispatch(x, chosen, size=kernel_tile(chosen.size, count), count=count)
    return [Chosen(stack, numbers) for stack in weights], tiles.reshape(-1, x.shape[1])


_dispatch = jax.jit(dispatch, static_argnames=("size", "count"))


def _least_bytes(weight: Weight) -> int:
    """The bytes that a matmul must read: the weight, or the experts that some token chose."""
    if not isinstance(weight, Chosen):
        return sum(array.nbytes for array in jax.tree.leaves(weight))
    used = {*weight.numbers.tolist()} - {-1}
    return sum(array.nbytes // len(array) for array in jax.tree.leaves(weight.stack)) * len(used)


def chain(
    multiply: kernel_check.Multiply, links: int, weights: list[Weight], x: jax.Array
) -> list[Any]:
    """Runs `links` matmuls, with barriers that put them in sequence.

    It returns every output, since XLA would drop a matmul whose output is unused.
    """
    outputs = []
    for link in range(links):
        x, output = lax.optimization_barrier((x, multiply(weights[link % len(weights)], x)))
        outputs.append(output)
    return outputs


def prepare(setup: Setup, matrix: Matrix, tokens: int, way: str) -> Measure:
    """Compiles a case. It keeps no weights until it is timed, since all cases' would not fit."""
    [weight], x = _operands(matrix, tokens, copies=1)
    kernel_check.relative_error(jnp.zeros(()), weight, x)  # Compiles the reference.
    record = {**matrix._asdict(), "tokens": tokens, "way": way, "bytes": _least_bytes(weight)}
    copies = 1 if setup.rehearsal else _COPIES
    repeats = min(-(-_LEAST_CHAIN_BYTES // (copies * record["bytes"])), _MOST_LINKS // copies)
    links = 2 if setup.rehearsal else copies * repeats

    options: dict[str, Any] = {}
    if way == "xla" and matrix.format not in _FUSED_BY_XLA:
        options = _CUBLAS
    multiply = (
        kernel_check.through(kernel_check.local_kernel())
        if way == "kernel"
        else type(weight).in_xla
    )
    layers = functools.partial(chain, multiply, links)
    program = lowered(layers, [weight] * copies, x).compile(options)

    def measure() -> Record:
        weights, x = _operands(matrix, tokens, copies)
        checked = verdict(kernel_check.relative_error(program(weights, x)[-1], weights[-1], x))
        if not setup.can_time(way):
            return record | checked
        return record | checked | {"seconds": seconds_per_call(lambda: program(weights, x)) / links}

    return measure
