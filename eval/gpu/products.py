"""The product kernel's error and time, beside XLA's, on the matrices of published models.

A time is that of one call in a chain of layers, each with its own copy of the weight. It includes
two small launches that a model merges with their neighbours: one reorders the inputs, and one adds
up the parts of the sums.
"""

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

_COPIES = 8  # Together far larger than L2, and longer to read than the host takes for a call.
_CHOSEN = 8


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
    kernel = trial.through(trial.local_kernel())
    for case in _TINY if rehearsal else CASES:
        seeds = range(1 if rehearsal else _COPIES)
        copies = [trial.random_weight(case.format, case.shape, seed) for seed in seeds]
        operands = [_operands(copies, tokens) for tokens in case.tokens]
        ways = [kernel] if rehearsal else [kernel, lambda weight, x: weight.in_xla(x)]
        with ThreadPoolExecutor() as pool:  # Everything is compiled before anything is timed.
            programs = [[pool.submit(_compiled, way, *each) for way in ways] for each in operands]
        for tokens, (weights, x), compiled in zip(case.tokens, operands, programs, strict=True):
            calls = [functools.partial(each.result(), weights, x) for each in compiled]
            row = {
                "name": case.name,
                "format": case.format,
                "shape": "x".join(map(str, case.shape)),
                "tokens": tokens,
                "error": trial.relative_error(calls[0]()[0], weights[0], x),
                "bytes": _least_bytes(weights[0]),
            }
            if not rehearsal:
                for key, call in zip(("seconds", "xla_seconds"), calls, strict=True):
                    row[key] = median_seconds(call, jax.block_until_ready) / _COPIES
            yield row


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


def _compiled(multiply: trial.Multiply, weights: list[Weight], x: jax.Array) -> Callable[..., Any]:
    def chain(weights: list[Weight], x: jax.Array) -> list[jax.Array]:
        outputs = []
        for weight in weights:
            x, output = lax.optimization_barrier((x, multiply(weight, x)))
            outputs.append(output)
        return outputs

    return jax.jit(chain).lower(weights, x).compile()


def _least_bytes(weight: Weight) -> int:
    """Of the weight, or of the experts that some token chose."""
    if not isinstance(weight, Chosen):
        return sum(array.nbytes for array in jax.tree.leaves(weight))
    used = {*weight.numbers.tolist()} - {-1}
    return sum(array.nbytes // len(array) for array in jax.tree.leaves(weight.stack)) * len(used)
