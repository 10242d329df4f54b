"""The stages for the attention kernels: against XLA and cuDNN, and against their other tilings."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ddtree_jax.ops.attention import measure
from ddtree_jax.ops.attention.prefill import joined
from ddtree_jax.pallas import tree_attention
from ddtree_jax.pallas.cards import KERNELS, Card, current_card, interpreted_card
from ddtree_jax.pallas.launch import run_kernel
from ddtree_jax.pallas.tiling import Sizes, Tiling, choose_tiling, fill_card
from eval.gpu.shapes import DTYPE, SHAPES, TINY_SHAPES, fields_of
from eval.gpu.stage import Record, first_line, the_card

_TENSOR_MEMORY_COLUMNS = 512

Entrant = tuple[Record, Callable[[], float] | None]
"""What is known once it has compiled, and what will time it."""


def _ours(attend: measure.Attend, operands: measure.Operands, timed: bool) -> Entrant:
    error = measure.relative_error(jax.jit(attend)(*operands), operands)
    return {"error": error}, measure.stopwatch_of(attend, operands) if timed else None


def _cudnn(operands: measure.Operands, timed: bool) -> Entrant:
    """With a dense mask and the kernels' packing of heads. Joining and packing are not timed."""
    query = operands[0]
    rows, heads, *_, head_size = query.shape
    kv_heads = operands[1].keys.shape[1]

    @jax.jit
    def prepare(query: jax.Array, *rest: Any) -> tuple[jax.Array, Any, jax.Array]:
        seen, visible = joined(*rest)
        packed = query.reshape(rows, kv_heads, -1, head_size)
        packed, seen = jax.tree.map(lambda x: x.swapaxes(1, 2), (packed, seen))
        return packed, seen, jnp.tile(visible, (1, heads // kv_heads, 1))[:, None]

    def attend(packed: jax.Array, seen: Any, visible: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(
            packed, seen.keys, seen.values, mask=visible, implementation="cudnn" if timed else "xla"
        )

    try:
        prepared = prepare(*operands)
        output = jax.jit(attend)(*prepared).swapaxes(1, 2).reshape(query.shape)
    except Exception as refusal:  # A peer may refuse a card or a shape in any way.
        return {"refused": first_line(refusal)}, None
    error = measure.relative_error(output, operands)
    return {"error": error}, measure.stopwatch(attend, *prepared) if timed else None


def _race(entrants: list[tuple[Record, Entrant]]) -> Iterator[Record]:
    with the_card():
        for name, (known, stopwatch) in entrants:
            yield name | known | ({"seconds": stopwatch()} if stopwatch else {})


def _problems(rehearsal: bool) -> Iterator[tuple[Sizes, measure.Operands]]:
    for shape in TINY_SHAPES if rehearsal else SHAPES:
        yield shape, measure.random_operands(shape, DTYPE, [shape.capacity] * shape.rows)


def _kernels() -> list[str]:
    card = current_card()
    return [name for name, majors in KERNELS.items() if card is None or card.major in majors]


def measure_one(rehearsal: bool, name: str) -> Iterator[Record]:
    """Of `cudnn`, or of an implementation of ours, if the card runs it."""
    if name in KERNELS and name not in _kernels():
        return
    attend = functools.partial(tree_attention, implementation=name)
    enter = _cudnn if name == "cudnn" else functools.partial(_ours, attend)
    entrants = [
        ({"name": name, **fields_of(shape)}, enter(operands, not rehearsal))
        for shape, operands in _problems(rehearsal)
    ]
    yield from _race(entrants)


def _tilings_to_try(kernel: str, shape: Sizes, card: Card) -> Iterator[Tiling]:
    """The chosen tiling; then other splits, and every other tile that fits."""
    chosen = choose_tiling(kernel, shape, card)
    for splits in dict.fromkeys([chosen.splits, max(chosen.splits // 2, 1), 2 * chosen.splits]):
        yield chosen._replace(splits=splits)
    for warpgroups in (1, 2):
        for keys in (32, 64) if kernel == "sm120" else (64, 128):
            tiling = fill_card(chosen._replace(warpgroups=warpgroups, keys=keys), shape, card)
            columns = warpgroups * (1.5 * keys + tiling.value_size) if kernel == "sm100" else 0
            if tiling != chosen and tiling.stages >= 2 and columns <= _TENSOR_MEMORY_COLUMNS:
                yield tiling


def tune(rehearsal: bool) -> Iterator[Record]:
    for shape, operands in _problems(rehearsal):
        for kernel in _kernels():
            card = current_card() or interpreted_card(kernel)
            for tiling in _tilings_to_try(kernel, shape, card):
                attend = functools.partial(run_kernel, kernel=kernel, tiling=tiling)
                name = {"name": kernel, "tiling": tiling._asdict(), **fields_of(shape)}
                yield from _race([(name, _ours(attend, operands, not rehearsal))])
