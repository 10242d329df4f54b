"""The best few logits through the kernel, in one pass. `tree.ranking.rank` is its reference."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ddtree_jax.cpu import library


def rank(
    logits: Float[Array, "*rows vocab"], kept: int, with_total: bool = True
) -> tuple[Array, Array, Array]:
    """The `kept` best, their indices, and the log of the softmax's denominator if it is wanted."""
    *rows, vocab = logits.shape
    shape = (*rows, max(1, min(kept, vocab)))
    results = [(shape, jnp.float32), (shape, jnp.int32), (rows, jnp.float32)]
    best, index, total = library.call_for_several(
        "rank",
        [jax.ShapeDtypeStruct(*result) for result in results],
        jax.lax.stop_gradient(logits).astype(jnp.float32),
        vmap_method="expand_dims",
        with_total=with_total,
    )
    return best[..., :kept], index[..., :kept], total
