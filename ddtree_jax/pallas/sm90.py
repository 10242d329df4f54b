"""The kernel for Hopper: `wgmma`, which reads the keys and values where TMA put them."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ddtree_jax.pallas.kernel import Architecture, Work
from ddtree_jax.pallas.softmax import Softmax, across

_LAYOUT = plgpu.Layout.WGMMA


def _attend(work: Work, _: None) -> Softmax:
    (queries, value_size), dtype = work.output.shape, work.output.dtype

    def add_product(total: Array, left: Any, right_ref: Any) -> Array:
        if work.interpreted:  # Which also shows the race detector what a product reads.
            return total + jnp.dot(left[...], right_ref[...], preferred_element_type=jnp.float32)
        return pl.run_state(lambda ref: plgpu.wgmma(ref, left, right_ref))(plgpu.ACC.init(total))

    def zeros(width: int) -> Array:
        return plgpu.layout_cast(jnp.zeros((queries, width), jnp.float32), _LAYOUT)

    def take_step(step: Array, carry: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
        softmax, weighted = carry
        keys = work.keys.acquire(step)
        scores = add_product(zeros(keys.shape[0]), work.tile, keys.transpose((1, 0)))
        work.keys.release(step, work.steps)
        softmax, weights, decay = work.weigh(softmax, scores, step)
        weighted *= across(decay, value_size)
        weighted = add_product(weighted, weights.astype(dtype), work.values.acquire(step))
        work.values.release(step, work.steps)
        return softmax, weighted

    start = (Softmax.empty(queries, _LAYOUT), zeros(value_size))
    softmax, weighted = lax.fori_loop(0, work.steps, take_step, start)
    work.output[...] = softmax.normalise(weighted).astype(dtype)
    return softmax


ARCHITECTURE = Architecture("sm90", _LAYOUT, lambda tiling, dtype: None, _attend, True)
