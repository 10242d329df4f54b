"""Whether a model's weights can fit a mesh at all. Caches and activations come on top."""

import os
import re
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from ddtree_jax.errors import InputError
from ddtree_jax.ops.mesh import MODEL, bytes_on_each_device

_GIB = 2**30


def host_bytes() -> int:
    """With swap."""
    details = Path("/proc/meminfo")
    swap = re.search(r"SwapTotal:\s*(\d+) kB", details.read_text() if details.exists() else "")
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") + 1024 * int(
        swap[1] if swap else 0
    )


def device_bytes(mesh: Mesh) -> int | None:
    """None for CPUs, which share the host's memory."""
    limit: int | None = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
    return limit


def check_room(name: str, weights: Any, mesh: Mesh, may_quantise: bool) -> None:
    """`weights` are shapes with their placements."""
    needed, limit = bytes_on_each_device(weights), device_bytes(mesh)
    if limit is None:
        needed, limit = needed * len(mesh.local_devices), host_bytes()
        where, cures = "of memory, and this machine has", ["a larger machine"]
    else:
        devices = -(-needed * mesh.shape[MODEL] // limit)
        where = "on each device, and JAX may use"
        cures = [f"a model axis of at least {devices}", "a larger XLA_PYTHON_CLIENT_MEM_FRACTION"]
    if needed > limit:
        cures += ["--weights int8"] * may_quantise
        raise InputError(
            f"the weights of {name} need {needed / _GIB:,.1f} GiB {where} {limit / _GIB:,.1f} GiB; "
            f"use {', '.join(cures)} or a smaller model"
        )
