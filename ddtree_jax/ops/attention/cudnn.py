"""Attention for prefill on an NVIDIA GPU: cuDNN's where that works, or else XLA's.

With either, memory grows with the chunk size times the capacity, never with the square of the
prompt's length.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ddtree_jax.ops.attention import measure
from ddtree_jax.ops.attention.mask import KeyValues, TreeMask, contiguous, with_short_table
from ddtree_jax.ops.attention.xla import xla_attention
from ddtree_jax.ops.self_tests import MOST_ERROR
from ddtree_jax.pallas.gpus import WIDEST_HEAD, current_device, current_gpu
from ddtree_jax.pallas.tiling import Sizes
from ddtree_jax.progress import log

_MASK_ALIGNMENT = 64
_LEAST_CONTEXT = 2048


def cudnn_attention(
    query: Array,
    own: KeyValues,
    context: KeyValues,
    mask: TreeMask,
    sinks: Array | None = None,
    scale: float | None = None,
) -> Array:
    *_, blocks, _, size = query.shape
    if own.values.shape[-1] != size:
        return xla_attention(query, own, context, mask, sinks, scale)
    offered = current_gpu() is not None and query.dtype.itemsize == 2 and blocks == 1
    if offered and sinks is None and size <= WIDEST_HEAD:
        shape = Sizes(2, query.shape[1], own.keys.shape[1], nodes=128, capacity=256, head_size=size)
        if _cudnn_works(current_device(), shape, query.dtype.name):

            def attend(pages: Array | None) -> Array:
                shorter = mask.replace(pages=pages)
                return library_attention(query, own, context, shorter, scale, library="cudnn")

            page_size = context.keys.shape[2]
            return with_short_table(attend, mask.pages, page_size, mask.end.max(), _LEAST_CONTEXT)
    return xla_attention(query, own, context, mask, sinks, scale)


def joined(
    own: KeyValues, context: KeyValues, mask: TreeMask
) -> tuple[KeyValues, Bool[Array, "rows nodes keys"]]:
    """The nodes' keys and values concatenated with the context's, and the mask over them.

    Slots of the context that no query sees are zeroed.
    """
    capacity, context = mask.capacity(context), contiguous(context, mask.pages)
    in_context = mask.visible_in_context(jnp.arange(capacity))[:, 0]
    live = in_context.any(1)
    padding = (0, -(mask.positions.shape[-1] + capacity) % _MASK_ALIGNMENT)

    def join(near: Array, far: Array) -> Array:
        both = jnp.concatenate([near[:, :, 0], jnp.where(live[:, None, :, None], far, 0)], axis=2)
        return jnp.pad(both, [(0, 0), (0, 0), padding, (0, 0)])

    visible = jnp.concatenate([mask.visible_in_block()[:, 0], in_context], axis=-1)
    return jax.tree.map(join, own, context), jnp.pad(visible, [(0, 0), (0, 0), padding])


def library_attention(
    query: Array,
    own: KeyValues,
    context: KeyValues,
    mask: TreeMask,
    scale: float | None = None,
    *,
    library: Literal["cudnn", "xla"],
) -> Array:
    """`tree_attention` through `jax.nn.dot_product_attention`, for one block in each row.

    The concatenation copies the layer's KV cache. Merging the results of two calls instead would be
    inexact, since JAX rounds the softmax's normaliser to 16 bits.
    """
    seen, visible = joined(own, context, mask)
    held = jnp.minimum(mask.end[:, 0], mask.capacity(context))
    output = jax.nn.dot_product_attention(
        query[:, :, 0].swapaxes(1, 2),
        seen.keys.swapaxes(1, 2),
        seen.values.swapaxes(1, 2),
        mask=visible[:, None],
        scale=scale,
        key_value_seq_lengths=(query.shape[3] + held).astype(jnp.int32),
        implementation=library,
    )
    sees_any = visible.any(-1)[:, :, None, None]
    return jnp.where(sees_any, output, 0).swapaxes(1, 2)[:, :, None]


@functools.cache
def _cudnn_works(device: Any, shape: Sizes, dtype: str) -> bool:
    """Whether cuDNN passes a self-test on these heads, which depends on its version and the GPU."""

    def error() -> float:
        with jax.default_device(device):
            operands = measure.random_operands(shape, dtype, [shape.capacity - 29, 0])
            attend = jax.jit(functools.partial(library_attention, library="cudnn"))
            return measure.relative_error(attend(*operands), operands)

    # The caller is being traced. Traces and meshes belong to a thread, so a new one runs eagerly.
    with ThreadPoolExecutor(1) as pool:
        self_test = pool.submit(error)
    if refusal := self_test.exception():
        reason = f"{type(refusal).__name__}: {refusal}".splitlines()[0]
    elif self_test.result() > MOST_ERROR:
        reason = f"relative error {self_test.result():.2g}"
    else:
        return True
    log.warning("prefill uses XLA, not cuDNN (%s)", reason)
    return False
