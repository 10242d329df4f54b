"""The product kernel's error and time, beside XLA's, on the matrices of published models.

A time is that of one call in a chain of layers, each with its own copy of the weight. It includes
two small launches that a model merges with their neighbours: one reorders the inputs, and one adds
up the parts of the sums.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ddtree_jax.layers.experts import deal, kernel_tile
from ddtree_jax.layers.storage import trial
from ddtree_jax.layers.storage.weight import Chosen, Weight
from ddtree_jax.ops.attention.measure import median_seconds
from eval.gpu.stage import the_card

_COPIES = 8  # Together far larger than L2, and longer to read than the host takes for a call.
_CHOSEN = 8
# XLA's products with these are autotuned. It copies any other weight first, and then gets cuBLAS.
_FUSED_BY_XLA = ("fp8", "int8")
_CUBLAS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Case(NamedTuple):
    name: str
    format: str
    shape: tuple[int, ...]
    tokens: tuple[int, ...]


_UP, _DOWN = ("Qwen3.6-27B gate and up", (34_816, 5120)), ("Qwen3.6-27B down", (5120, 17_408))
_EXPERTS_UP = "Qwen3-30B-A3B experts, gate and up", (128, 1536, 2048)
_EXPERTS_DOWN = "Qwen3-30B-A3B experts, down", (128, 2048, 768)
CASES = [
    Case(name, format, shape, tokens)
    for format, (name, shape), tokens in [
        ("nvfp4", _UP, (1, 16, 64, 256)),
        ("bfloat16", _EXPERTS_UP, (1, 16, 64, 256)),
        ("block-fp8", _UP, (1, 16, 64, 256)),
        ("nvfp4", _DOWN, (1, 64)),
        ("bfloat16", _EXPERTS_DOWN, (1, 64)),
        ("nvfp4", _EXPERTS_UP, (1, 64)),
        ("block-fp8", _DOWN, (1, 64)),
        ("fp8", _UP, (1, 64)),
        ("int8", _UP, (1, 64)),
    ]
]
_TINY = [Case("tiny", "nvfp4", (64, 256), (1,)), Case("tiny experts", "bfloat16", (8, 8, 64), (1,))]


def measure(rehearsal: bool) -> Iterator[dict[str, Any]]:
    """A row for each case and number of tokens. A rehearsal is tiny, and has no times."""
    for case in _TINY if rehearsal else CASES:
        yield from _rows(case, rehearsal)


def _rows(case: Case, rehearsal: bool) -> list[dict[str, Any]]:
    seeds = range(1 if rehearsal else _COPIES)
    copies = [trial.random_weight(case.format, case.shape, seed) for seed in seeds]
    operands = [_operands(copies, tokens) for tokens in case.tokens]
    calls = _compiled(trial.through(trial.local_kernel()), operands, {})
    outputs = [np.asarray(call()[0]) for call in calls]
    rows = [
        {
            "name": case.name,
            "format": case.format,
            "shape": "x".join(map(str, case.shape)),
            "tokens": tokens,
            "error": trial.relative_error(output, weights[0], x),
            "bytes": _least_bytes(weights[0]),
        }
        for tokens, output, (weights, x) in zip(case.tokens, outputs, operands, strict=True)
    ]
    if len(case.shape) == 2:
        for row, output in zip(rows, outputs, strict=True):  # All start with the same token.
            row["same_bits_as_alone"] = np.array_equal(output[0], outputs[0][0])
    if rehearsal:
        return rows
    is_tuned = case.format in _FUSED_BY_XLA
    with the_card() if is_tuned else contextlib.nullcontext():
        peers = _compiled(lambda weight, x: weight.in_xla(x), operands, {} if is_tuned else _CUBLAS)
    with the_card():
        for key, timed in (("seconds", calls), ("xla_seconds", peers)):
            for row, call in zip(rows, timed, strict=True):
                row[key] = median_seconds(call, jax.block_until_ready) / _COPIES
    return rows


def _operands(copies: list[Weight], tokens: int) -> tuple[list[Weight], jax.Array]:
    """For a stack, each token chooses its experts at random, and is dealt as a layer would."""
    x = trial.random_inputs(tokens, copies[0].shape[-1])
    leading = jax.tree.leaves(copies[0])[0].shape[:-2]
    if not leading:
        return copies, x
    [count] = leading
    chosen = np.random.default_rng(0).random((tokens, count)).argsort(1)[:, :_CHOSEN]
    dealt = functools.partial(deal, size=kernel_tile(chosen.size, count), count=count)
    numbers, tiles, _ = jax.jit(dealt)(x, jnp.asarray(chosen))
    return [Chosen(stack, numbers) for stack in copies], tiles.reshape(-1, x.shape[1])


def _compiled(
    multiply: trial.Multiply, operands: list[Any], options: dict[str, Any]
) -> list[Callable[[], Any]]:
    def chain(weights: list[Weight], x: jax.Array) -> list[jax.Array]:
        outputs = []
        for weight in weights:
            x, output = lax.optimization_barrier((x, multiply(weight, x)))
            outputs.append(output)
        return outputs

    def one(given: Any) -> Callable[[], Any]:
        return functools.partial(jax.jit(chain).lower(*given).compile(options), *given)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(one, operands))


def _least_bytes(weight: Weight) -> int:
    """Of the weight, or of the experts that some token chose."""
    if not isinstance(weight, Chosen):
        return sum(array.nbytes for array in jax.tree.leaves(weight))
    used = {*weight.numbers.tolist()} - {-1}
    return sum(array.nbytes // len(array) for array in jax.tree.leaves(weight.stack)) * len(used)
