"""The matmul kernel's epilogue: it adds up the splits' sums, and applies the fused operations.

It works on 16 tokens of one panel at a time, as four pieces of 32 outputs. `FusedOps.finish` is
its reference.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from ddtree_jax.pallas.matmul.tiling import PANEL, WARPGROUPS
from ddtree_jax.pallas.pieces import TOKENS, by_token, down, in_float32
from ddtree_jax.pallas.pipeline import fetch
from ddtree_jax.pallas.softmax import across

if TYPE_CHECKING:
    from ddtree_jax.ops.matmul.fused import FusedOps, Heads

WIDTH = 32
_LAYOUT = by_token(WIDTH)


class Buffers(NamedTuple):
    """Each warpgroup's pieces on their way to the output, by TMA, which drops what is past its end.

    A residual arrives in the same memory, on the barrier `landed`.
    """

    pieces: Any
    landed: Any

    @classmethod
    def scratch(cls, fused: "FusedOps", dtype: DTypeLike) -> Self:
        count = PANEL // WIDTH // (1 + fused.gated)
        # Left to infer a tiling, Mosaic picks one of eight tokens, and needs a multiple of eight.
        tiling = (plgpu.TilingTransform((1, WIDTH)),)  # type: ignore[abstract]
        pieces = plgpu.SMEM((WARPGROUPS, count, TOKENS, WIDTH), dtype, transforms=tiling)
        landed = plgpu.Barrier(num_arrivals=count, num_barriers=WARPGROUPS)
        return cls(pieces, None if fused.residual is None else landed)


def _columns(first: Array) -> Any:
    return pl.ds(pl.multiple_of(first, WIDTH), WIDTH)


def _total(terms: Any) -> Array:
    return functools.reduce(jnp.add, terms)


def finish(
    sums: Any,
    squares: Any,
    scaled: Callable[[Array, Any], Array],
    fused: "FusedOps",
    out: Any,
    buffers: Buffers,
    tokens: Any,
    starts: list[Array],
) -> None:
    """Finishes 16 `tokens` of this thread block's panel, and writes them to `out`.

    Args:
        sums, squares: References to the parts of their sums, `[parts, tokens, PANEL]`, and with a
            norm to each split's sums of squares, `[splits, tokens]`.
        scaled: Applies the weight's own scales to a piece, given its outputs.
        starts: The first output of each of the runs that make up the panel.
    """
    panel, warpgroup = map(lax.axis_index, ("panel", "warpgroup"))
    buffer, run = buffers.pieces.at[warpgroup], PANEL // len(starts)
    places = [_columns(panel * run + first) for first in range(0, run, WIDTH)]

    if fused.residual is not None:
        for number, place in enumerate(places):
            fetch(fused.residual.at[tokens, place], buffer.at[number], buffers.landed.at[warpgroup])

    pieces = []
    outputs = [_columns(start + first) for start in starts for first in range(0, run, WIDTH)]
    for first, own in zip(range(0, PANEL, WIDTH), outputs, strict=True):
        parts = (sums.at[part, :, pl.ds(first, WIDTH)] for part in range(sums.shape[0]))
        pieces.append(scaled(_total(in_float32(part, _LAYOUT) for part in parts), own))
    if fused.norm:
        parts = (squares.at[split] for split in range(squares.shape[0]))
        total = _total(in_float32(part, _LAYOUT.reduce(1)) for part in parts)
        unit = across(lax.rsqrt(total / fused.norm.weight.shape[0] + fused.norm.epsilon), WIDTH)
        pieces = [piece * unit for piece in pieces]
    if fused.bias is not None:
        biases = (down(fused.bias.at[own], _LAYOUT) for own in outputs)
        pieces = [piece + bias for piece, bias in zip(pieces, biases, strict=True)]
    if fused.gated:
        gates, ups = pieces[: len(places)], pieces[len(places) :]
        pieces = [gate / (1 + jnp.exp(-gate)) * up for gate, up in zip(gates, ups, strict=True)]
    if fused.residual is not None:
        plgpu.barrier_wait(buffers.landed.at[warpgroup])
        pieces = [piece + in_float32(buffer.at[n], _LAYOUT) for n, piece in enumerate(pieces)]

    if fused.heads:  # `out` is `[heads, tokens, head_size]`.
        count, turned, goals = fused.heads.size // WIDTH, [], []
        for first in range(0, len(pieces), count):
            head = panel * (len(pieces) // count) + first // count
            turned += _turned(pieces[first : first + count], fused.heads, head, tokens)
            goals += [out.at[head, tokens, pl.ds(n * WIDTH, WIDTH)] for n in range(count)]
        pieces = turned
    else:
        goals = [out.at[tokens, place] for place in places]
    for number, piece in enumerate(pieces):
        buffer[number] = piece.astype(buffer.dtype)
    plgpu.commit_smem()
    for number, goal in enumerate(goals):
        plgpu.copy_smem_to_gmem(buffer.at[number], goal)
    plgpu.wait_smem_to_gmem(0)


def _turned(pieces: list[Array], heads: "Heads", head: Array, tokens: Any) -> list[Array]:
    """One head's pieces, after its norm and RoPE. A head of values stays as it is."""
    turned, queries, keys = list(pieces), heads.queries, heads.keys
    head = jnp.full_like(pieces[0], head, jnp.int32)
    if heads.query_norm and heads.key_norm:
        mean = _total(piece * piece for piece in pieces).sum(axis=1) / heads.size
        unit = across(lax.rsqrt(mean + heads.key_norm.epsilon), WIDTH)
        for number, piece in enumerate(pieces):
            of_query, of_key = (
                down(norm.weight.at[pl.ds(number * WIDTH, WIDTH)], _LAYOUT) + norm.offset
                for norm in (heads.query_norm, heads.key_norm)
            )
            turned[number] = piece * unit * jnp.where(head < queries, of_query, of_key)
    half = heads.cos.shape[-1] // WIDTH
    for number in range(half):
        at = (tokens, pl.ds(number * WIDTH, WIDTH))
        cos, sin = in_float32(heads.cos.at[at], _LAYOUT), in_float32(heads.sin.at[at], _LAYOUT)
        one, other = turned[number], turned[number + half]
        turned[number], turned[number + half] = one * cos - other * sin, other * cos + one * sin
    return [jnp.where(head < queries + keys, *pair) for pair in zip(turned, pieces, strict=True)]
