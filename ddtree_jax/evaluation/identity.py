"""What a stored result was made with: the models, the versions and the hardware."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ddtree_jax.models.drafter import Drafter
from ddtree_jax.models.target import Target


@jax.jit
def _checksum(weight: Array) -> Array:
    """In integers, so that it is the same on every device and in every order of summation."""
    bits = lax.bitcast_convert_type(weight.astype(jnp.bfloat16), jnp.uint16).astype(jnp.uint32)
    return (bits.ravel() * (2 * jnp.arange(bits.size, dtype=jnp.uint32) + 1)).sum()


def digest_of(arrays: Any, *settings: Any) -> str:
    sums = [int(_checksum(weight)) for weight in jax.tree.leaves(arrays)]
    return hashlib.sha256(repr((sums, settings)).encode()).hexdigest()[:16]


def models_identity(target: Target, drafter: Drafter) -> dict[str, str]:
    """Tells pairs apart by their content, whatever their names."""
    config = drafter.config
    guessing = (config.block_size, config.mask_id, config.feature_layers, config.causal)
    scales = (config.embedding_scale, config.logit_scale, config.logit_cap)
    ropes = [[f"{x:.6g}" for x in c.rope.frequencies] for c in (target.config, config.stack)]
    return {
        "target": digest_of(target, ropes[0]),
        "drafter": digest_of(drafter, ropes[1], guessing, scales),
        "dtype": target.dtype.name,
    }


def environment(target: Target) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("ddtree-jax", "jax", "jaxlib", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions | {"hardware": hardware(target)}


def hardware(target: Target) -> str:
    device = target.mesh.local_devices[0]
    if device.platform != "cpu":
        return f"{target.mesh.size} x {device.device_kind}"
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} cores of {name}"
