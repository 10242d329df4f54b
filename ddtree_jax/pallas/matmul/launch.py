"""Runs the kernel, on a GPU or in the interpreter. Importing this imports Mosaic GPU."""

import functools
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ddtree_jax.pallas.matmul.kernel import kernel_matmul
from ddtree_jax.pallas.worker import call_in_worker

# Jitted so that a model's layers share one trace.
_STATIC = ("dtype", "format", "tiling", "overlap", "interpret")
_kernel = jax.jit(kernel_matmul, static_argnames=_STATIC)


def run_kernel(operands: tuple[Any, ...], interpreted: bool, **settings: Any) -> Array:
    """Calls `kernel_matmul` with its positional `operands` and its static `settings`."""
    if not interpreted:
        return _kernel(*operands, **settings)
    x, weights, *_, fused = operands
    shape = (len(x), weights.values.shape[1] // (1 + fused.gated))
    output = jax.ShapeDtypeStruct(shape, settings["dtype"])
    from_worker = functools.partial(_from_worker, settings)
    return jax.pure_callback(from_worker, output, *operands, vmap_method="sequential")


def _from_worker(settings: dict[str, Any], *operands: Any) -> np.ndarray:
    return call_in_worker(interpret, jax.tree.map(np.asarray, operands), settings)


def interpret(operands: Any, settings: dict[str, Any]) -> np.ndarray:
    """Runs the kernel in the interpreter. Call it through `call_in_worker`."""
    return np.asarray(_kernel(*operands, **settings, interpret=plgpu.InterpretGPUParams()))
