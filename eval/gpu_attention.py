"""A stage of gpu_check.py: the kernels against their peers in JAX, or with --tune their tilings."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from gpu_shapes import DTYPE, SHAPES, TINY_SHAPES, emit, first_line, least_bytes

from ddtree_jax.ops.attention import measure
from ddtree_jax.ops.attention.prefill import joined
from ddtree_jax.pallas import tree_attention
from ddtree_jax.pallas.cards import KERNELS, Card, current_card, interpreted_card
from ddtree_jax.pallas.launch import run_kernel
from ddtree_jax.pallas.tiling import Sizes, Tiling, choose_tiling, fill_card

_MEMORY_CLOCK_KHZ, _MEMORY_BUS_BITS = 36, 37  # Of the driver's CUdevice_attribute.
_TENSOR_MEMORY_COLUMNS = 512


def memory_bandwidth() -> float | None:
    """The first card's peak, in bytes a second, from what its driver reports."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    clock, bits = ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.byref(clock), _MEMORY_CLOCK_KHZ, 0)
    driver.cuDeviceGetAttribute(ctypes.byref(bits), _MEMORY_BUS_BITS, 0)
    return 2 * clock.value * 1000 * bits.value / 8 or None


def try_ours(attend: measure.Attend, operands: measure.Operands, timed: bool) -> dict[str, Any]:
    error = measure.relative_error(jax.jit(attend)(*operands), operands)
    return {"error": error, "seconds": measure.seconds_of(attend, operands) if timed else None}


def try_library(
    library: Literal["xla", "cudnn"], operands: measure.Operands, timed: bool
) -> dict[str, Any]:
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
            packed, seen.keys, seen.values, mask=visible, implementation=library
        )

    prepared = prepare(*operands)
    output = jax.jit(attend)(*prepared).swapaxes(1, 2).reshape(query.shape)
    return {
        "error": measure.relative_error(output, operands),
        "seconds": measure.seconds_per_call(attend, *prepared) if timed else None,
    }


def tilings_to_try(kernel: str, shape: Sizes, card: Card) -> Iterator[Tiling]:
    """The chosen tiling; then other splits, and every other tile that fits."""
    chosen = choose_tiling(kernel, shape, card)
    for splits in dict.fromkeys([chosen.splits, max(chosen.splits // 2, 1), 2 * chosen.splits]):
        yield chosen._replace(splits=splits)
    for warpgroups in (1, 2):
        for keys in (chosen.queries // 2, chosen.queries):
            tiling = fill_card(chosen._replace(warpgroups=warpgroups, keys=keys), shape, card)
            columns = warpgroups * (1.5 * keys + tiling.head_size) if kernel == "sm100" else 0
            if tiling != chosen and tiling.stages >= 2 and columns <= _TENSOR_MEMORY_COLUMNS:
                yield tiling


def main(tune: bool) -> None:
    card = current_card()
    timed = card is not None
    kernels = [name for name, majors in KERNELS.items() if card is None or card.major in majors]
    emit(
        "machine",
        card=card._asdict() if card else None,
        jax=jax.__version__,
        bandwidth=memory_bandwidth() if card else None,
    )
    for shape in SHAPES if card else TINY_SHAPES:
        operands = measure.random_operands(shape, DTYPE, [shape.capacity] * shape.rows)
        if tune:
            for kernel in kernels:
                for tiling in tilings_to_try(kernel, shape, card or interpreted_card(kernel)):
                    attend = functools.partial(run_kernel, kernel=kernel, tiling=tiling)
                    result = try_ours(attend, operands, timed)
                    emit("tuning", shape, name=kernel, tiling=tiling._asdict(), **result)
            continue
        record = functools.partial(emit, "attention", shape, least_bytes=least_bytes(shape))
        for name in [*kernels, "xla"]:
            attend = functools.partial(tree_attention, implementation=name)
            record(name=name, **try_ours(attend, operands, timed))
        for library in ("xla", "cudnn"):
            try:
                record(name=f"jax.nn {library}", **try_library(library, operands, timed))
            except Exception as refusal:  # A peer may refuse a card or a shape in any way.
                record(name=f"jax.nn {library}", refused=first_line(refusal))


if __name__ == "__main__":
    main(tune="--tune" in sys.argv)
