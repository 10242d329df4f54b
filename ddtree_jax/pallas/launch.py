"""Runs a kernel by name, on a GPU or in the interpreter. Importing this imports Mosaic GPU."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ddtree_jax.pallas import sm100, sm120
from ddtree_jax.pallas.cards import current_card, interpreted_card
from ddtree_jax.pallas.kernel import kernel_attention
from ddtree_jax.pallas.mask import KeyValues, TreeMask
from ddtree_jax.pallas.tiling import Shape, Tiling, choose_tiling

ARCHITECTURES = {"sm100": sm100.ARCHITECTURE, "sm120": sm120.ARCHITECTURE}

# Jitted so that a model's layers share one trace.
_kernel = jax.jit(kernel_attention, static_argnames=("architecture", "tiling", "interpret"))
_INTERPRETER_LOCK = threading.Lock()


def run_kernel(
    query: Array,
    own: KeyValues,
    context: KeyValues,
    mask: TreeMask,
    *,
    kernel: str,
    tiling: Tiling | None = None,
    detect_races: bool = False,
) -> Array:
    """Checks nothing. Tuning and tests pass a `tiling`; `detect_races` is for the interpreter."""
    card, operands = current_card(), (query, own, context, mask)
    shape = Shape.of(query, context, mask)
    tiling = tiling or choose_tiling(kernel, shape, card or interpreted_card(kernel))
    if card:
        return _kernel(*operands, architecture=ARCHITECTURES[kernel], tiling=tiling)
    output = jax.ShapeDtypeStruct(query.shape, query.dtype)
    return jax.pure_callback(_interpreter(kernel, tiling, detect_races), output, *operands)


@functools.cache
def _interpreter(kernel: str, tiling: Tiling, detect_races: bool) -> Any:
    """The interpreted kernel as a host function: compiled once, not again in every layer."""
    settings = plgpu.InterpretGPUParams(detect_races=detect_races)

    def interpret(*operands: Any) -> np.ndarray:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            output = _kernel(
                *operands, architecture=ARCHITECTURES[kernel], tiling=tiling, interpret=settings
            )
            return np.asarray(output)

    def one_at_a_time(*operands: Any) -> np.ndarray:
        # The interpreter's state is global, and the devices of a mesh would trample it. A new
        # thread also starts free of the caller's mesh.
        with _INTERPRETER_LOCK, ThreadPoolExecutor(1) as pool:
            return pool.submit(interpret, *jax.tree.map(np.asarray, operands)).result()

    return one_at_a_time
