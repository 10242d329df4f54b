"""How large an engine's KV cache is."""

from typing import Any

import jax
import numpy as np

from ddtree_jax.decode.pool import page_bytes
from ddtree_jax.engine.pages import PoolLayout
from ddtree_jax.engine.policies import MAX_BUDGET
from ddtree_jax.errors import InputError
from ddtree_jax.ops.mesh import DATA
from ddtree_jax.settings import is_integer
from ddtree_jax.targets.room import free_bytes
from ddtree_jax.targets.target import Target

CHUNKS_IN_A_STEP = 8
"""A longer prefill takes several steps, so that it does not stall the running answers."""

# Of the free memory. The rest is for activations, the compiler and requests in flight.
_SHARE_OF_POOL, _SHARE_OF_PREFIXES = 3 / 4, 1 / 8


def layout_for(
    target: Target,
    one_page: Any,
    batch_size: int,
    kv_cache_bytes: int | None,
    prefix_cache_bytes: int | None,
) -> tuple[PoolLayout, int]:
    """The pools' sizes, and the most bytes of them that the prefix cache may hold."""
    limits = {"kv_cache_bytes": kv_cache_bytes, "prefix_cache_bytes": prefix_cache_bytes}
    for name, limit in limits.items():
        if limit is not None and not (is_integer(limit) and limit >= 0):
            raise InputError(f"{name} cannot be {limit!r}; use a whole number from 0")
    free, context = _steady(free_bytes(target.mesh)), target.config.context_length
    if kv_cache_bytes is not None and kv_cache_bytes > (most := free_bytes(target.mesh)):
        raise InputError(f"kv_cache_bytes is {kv_cache_bytes:,}, and {most:,} are free; lower it")
    kept = int(_SHARE_OF_PREFIXES * free) if prefix_cache_bytes is None else prefix_cache_bytes
    at_once = max(CHUNKS_IN_A_STEP * target.backend.chunk_size, MAX_BUDGET + 1)
    layout = PoolLayout(
        target.backend.page_size_for(target.attention),
        page_bytes(one_page),
        {},
        target.mesh.shape[DATA],
        at_once,
    )
    texts, longest = (
        batch_size + min(2 * batch_size + 2, -(-kept // layout.bytes_for(tokens)))
        for tokens in (layout.page_size, context)
    )
    limit = int(_SHARE_OF_POOL * free) if kv_cache_bytes is None else kv_cache_bytes
    return layout.filling(limit, texts, longest, context), kept


def _steady(size: int) -> int:
    """Rounds down, so that later runs and other processes get the same pool and so its programs."""
    if jax.process_count() > 1:
        from jax.experimental.multihost_utils import process_allgather

        size = int(process_allgather(np.int32(size >> 20)).min()) << 20
    dropped = max(size.bit_length() - 3, 0)
    return size >> dropped << dropped
