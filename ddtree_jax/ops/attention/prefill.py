"""Attention for a chunk of a prompt: cuDNN's or the CPU kernel where it works, else XLA's.

With each, memory grows with the chunk times the capacity, never with the prompt squared.
"""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ddtree_jax.ops.attention import cpu_kernel, measure
from ddtree_jax.ops.attention.reference import xla_attention
from ddtree_jax.ops.guard import MOST_ERROR
from ddtree_jax.pallas.cards import current_card, current_device
from ddtree_jax.pallas.mask import KeyValues, TreeMask, first_visible_slot, visible_in_block
from ddtree_jax.pallas.tiling import Sizes

_MASK_ALIGNMENT = 64


def prefill_attention(query: Array, own: KeyValues, context: KeyValues, mask: TreeMask) -> Array:
    offered = current_card() is not None and query.dtype.itemsize == 2 and query.shape[2] == 1
    shape = Sizes.of(query, context, mask)._replace(rows=2, nodes=128, capacity=256, window=None)
    if offered and _cudnn_works(current_device(), shape, query.dtype.name):
        return library_attention(query, own, context, mask, library="cudnn")
    if cpu_kernel.suits([query.shape[-1]], query.dtype):
        return cpu_kernel.cpu_attention(query, own, context, mask)
    return xla_attention(query, own, context, mask)


def joined(
    own: KeyValues, context: KeyValues, mask: TreeMask
) -> tuple[KeyValues, Bool[Array, "rows nodes keys"]]:
    """One run of keys, the nodes' and then the context's with dead slots zeroed, and its mask."""
    slots = jnp.arange(context.keys.shape[2])
    live = (mask.start <= slots) & (slots < mask.end)
    padding = (0, -(mask.positions.shape[-1] + len(slots)) % _MASK_ALIGNMENT)

    def join(near: Array, far: Array) -> Array:
        both = jnp.concatenate([near[:, :, 0], jnp.where(live[:, None, :, None], far, 0)], axis=2)
        return jnp.pad(both, [(0, 0), (0, 0), padding, (0, 0)])

    in_context = live[:, None] & (slots >= first_visible_slot(mask)[:, 0, :, None])
    visible = jnp.concatenate([visible_in_block(mask)[:, 0], in_context], axis=-1)
    return jax.tree.map(join, own, context), jnp.pad(visible, [(0, 0), (0, 0), padding])


def library_attention(
    query: Array,
    own: KeyValues,
    context: KeyValues,
    mask: TreeMask,
    *,
    library: Literal["cudnn", "xla"],
) -> Array:
    """`tree_attention` through `jax.nn.dot_product_attention`, for one block a row.

    Joining copies the layer's cache. Two calls could not be merged instead, since JAX rounds the
    softmax's normaliser to 16 bits.
    """
    seen, visible = joined(own, context, mask)
    output = jax.nn.dot_product_attention(
        query[:, :, 0].swapaxes(1, 2),
        seen.keys.swapaxes(1, 2),
        seen.values.swapaxes(1, 2),
        mask=visible[:, None],
        key_value_seq_lengths=(query.shape[3] + mask.end[:, 0]).astype(jnp.int32),
        implementation=library,
    )
    sees_any = visible.any(-1)[:, :, None, None]
    return jnp.where(sees_any, output, 0).swapaxes(1, 2)[:, :, None]


@functools.cache
def _cudnn_works(device: Any, shape: Sizes, dtype: str) -> bool:
    """Tries it on these heads: what cuDNN accepts depends on its version and on the card."""

    def error() -> float:
        with jax.default_device(device):
            operands = measure.random_operands(shape, dtype, [shape.capacity - 29, 0])
            attend = jax.jit(functools.partial(library_attention, library="cudnn"))
            return measure.relative_error(attend(*operands), operands)

    # The caller is being traced. Traces and meshes belong to a thread, so a new one runs eagerly.
    with ThreadPoolExecutor(1) as pool:
        trial = pool.submit(error)
    if refusal := trial.exception():
        reason = f"{type(refusal).__name__}: {refusal}".splitlines()[0]
    elif trial.result() > MOST_ERROR:
        reason = f"relative error {trial.result():.2g}"
    else:
        return True
    logging.getLogger("ddtree_jax").warning("prefill uses XLA, not cuDNN (%s)", reason)
    return False
