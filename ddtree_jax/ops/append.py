"""Whether a kernel may append to many caches at once, and its trial."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from ddtree_jax.ops import guard
from ddtree_jax.pallas import cards

_THREADS = 128
_MOST_CACHES = 256  # Their addresses must fit in a kernel's 4 KiB of parameters.
_TRIAL = guard.Trial("cache append", f"{__name__}:try_kernel", ())


def kernel_serves(mesh: Mesh, attention: str, caches: Sequence[Array]) -> bool:
    """Only beside a GPU kernel for attention. The first question on a card starts the trial."""
    if attention not in cards.KERNELS:
        return False
    alike = len({(cache.shape, cache.dtype) for cache in caches}) == 1
    if mesh.size > 1 or not alike or caches[0].shape[-1] % _THREADS or len(caches) > _MOST_CACHES:
        return False
    device = mesh.devices.flat[0]
    with jax.default_device(device):
        card = cards.current_card()
    return card is not None and (device not in jax.devices() or guard.passes(_TRIAL, card))


def append(
    caches: Sequence[Array],
    new: Array,
    start: Array,
    count: Array,
    ring: bool = False,
    interpret: Any = None,
) -> list[Array]:
    """See `pallas.append`, which is slow to import."""
    from ddtree_jax.pallas.append import append_in_place

    return append_in_place(caches, new, start, count, ring, interpret)


def try_kernel(interpret: Any = None, caches: int = 72, heads: int = 8) -> dict[str, Any]:
    """Against NumPy, with a whole path, a part of one, none, and one that meets the capacity."""
    random, start, count = np.random.default_rng(0), np.array([0, 7, 3, 14]), np.array([3, 1, 0, 3])
    old, new = (
        random.normal(size=(caches, len(start), heads, length, _THREADS)).astype(jnp.bfloat16)
        for length in (16, 3)
    )
    errors, repeatable = [], []
    for ring in (False, True):
        wanted = old.copy()
        for row, step in np.argwhere(np.arange(3) < count[:, None]):
            if ring or start[row] + step < 16:
                wanted[:, row, :, (start[row] + step) % 16] = new[:, row, :, step]
        run = jax.jit(functools.partial(append, ring=ring, interpret=interpret))
        found = [np.stack(run(list(old), new, start, count)) for _ in range(2)]
        errors.append(not np.array_equal(found[0], wanted))
        repeatable.append(np.array_equal(found[0], found[1]))
    return {"error": float(any(errors)), "repeatable": all(repeatable)}
