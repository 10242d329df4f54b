"""Top-k of logits, in XLA or in one pass of the C++ kernel. A tie goes to the lower index."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ddtree_jax.cpu import library
from ddtree_jax.tree import top_k

Logits = Float[Array, "*rows vocab"]


class TopK(NamedTuple):
    """One back end's top-k functions.

    Attributes:
        first: The greatest logit and its index. The logit is NaN if any is.
        several: The top `k` logits and their indices.
        with_log_total: The same, and also the log of the softmax's denominator.
    """

    first: Callable[[Logits], tuple[Array, Array]]
    several: Callable[[Logits, int], tuple[Array, Array]]
    with_log_total: Callable[[Logits, int], tuple[Array, Array, Array]]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _in_kernel(logits: Logits, k: int, with_total: bool) -> tuple[Array, Array, Array]:
    *rows, vocab = logits.shape
    shape = (*rows, max(1, min(k, vocab)))
    results = [(shape, jnp.float32), (shape, jnp.int32), (rows, jnp.float32)]
    best, index, total = library.call_for_several(
        "top_k",
        [jax.ShapeDtypeStruct(*result) for result in results],
        logits.astype(jnp.float32),
        vmap_method="expand_dims",
        with_total=with_total,
    )
    return best[..., :k], index[..., :k], total


@_in_kernel.defjvp
def _jvp(
    k: int, with_total: bool, primals: tuple[Logits], tangents: tuple[Logits]
) -> tuple[Any, Any]:
    (logits,), change = primals, tangents[0].astype(jnp.float32)
    best, index, total = _in_kernel(logits, k, with_total)
    of_total = (jax.nn.softmax(logits.astype(jnp.float32)) * change).sum(-1)
    of_index = np.zeros(index.shape, jax.dtypes.float0)
    return (best, index, total), (jnp.take_along_axis(change, index, -1), of_index, of_total)


def _first(logits: Logits) -> tuple[Array, Array]:
    best, index, _ = _in_kernel(logits, 1, False)
    return best[..., 0], index[..., 0]


def _several(logits: Logits, k: int) -> tuple[Array, Array]:
    best, index, _ = _in_kernel(logits, k, False)
    return best, index


def _with_log_total(logits: Logits, k: int) -> tuple[Array, Array, Array]:
    return _in_kernel(logits, k, True)


TOP_K_IN_XLA = TopK(top_k.first_best, top_k.top_k, top_k.with_log_total)
TOP_K_IN_KERNEL = TopK(_first, _several, _with_log_total)
