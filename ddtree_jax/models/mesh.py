"""The device mesh. Rows are split over `data`; heads, MLP columns and the vocabulary over `model`."""

from collections.abc import Mapping
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jaxtyping import Array

from ddtree_jax.errors import InputError

DATA, MODEL = "data", "model"

Arrays = TypeVar("Arrays")


def make_mesh(shape: tuple[int, int] = (1, 1)) -> Mesh:
    """A `(data, model)` mesh over the first devices.

    Its axes are automatic, so that code outside `models` needs to know nothing of them.
    """
    data, model = shape
    devices = jax.devices()
    if min(shape) < 1 or data * model > len(devices):
        count = len(devices)
        fitting = [f"{count // n},{n}" for n in range(1, count + 1) if count % n == 0]
        raise InputError(
            f"a mesh of {data},{model} does not fit the {count} device(s) here; "
            f"use {' or '.join(fitting)}"
        )
    auto = (AxisType.Auto, AxisType.Auto)
    return jax.make_mesh(shape, (DATA, MODEL), auto, devices=devices[: data * model])


def check_divides(mesh: Mesh, sizes: Mapping[str, int], kv_heads: int) -> None:
    """Refuses a model axis that does not divide `sizes`. KV heads are repeated if too few."""

    def misfit(parts: int) -> str | None:
        if kv_heads % parts and parts % kv_heads:
            return f"{kv_heads} KV heads"
        return next((f"{size} {name}" for name, size in sizes.items() if size % parts), None)

    if cause := misfit(mesh.shape[MODEL]):
        parts = [n for n in range(1, mesh.size + 1) if mesh.size % n == 0 and not misfit(n)]
        raise InputError(
            f"a model axis of {mesh.shape[MODEL]} does not divide the model's {cause}; use a mesh "
            f"of {' or '.join(f'{mesh.size // n},{n}' for n in parts)}"
        )


def sharding(mesh: Mesh, shape: tuple[int, ...], *axes: str | None) -> NamedSharding:
    """Splits the leading dimensions over `axes`, each only if it divides."""
    used = [
        axis if axis and mesh.shape[axis] > 1 and size % mesh.shape[axis] == 0 else None
        for size, axis in zip(shape, axes, strict=False)
    ]
    # One spelling for each placement, since `jit` compiles again for another.
    while used and used[-1] is None:
        used.pop()
    return NamedSharding(mesh, jax.P(*used))


def spread(mesh: Mesh, shape: tuple[int, ...]) -> NamedSharding:
    """Splits a matrix over both axes, to store it once; anything smaller is whole everywhere."""
    return sharding(mesh, shape, MODEL, DATA) if len(shape) > 1 else sharding(mesh, shape)


def constrain(x: Array, mesh: Mesh, *axes: str | None) -> Array:
    if mesh.size == 1:
        return x
    return jax.lax.with_sharding_constraint(x, sharding(mesh, x.shape, *axes))


def on_cpu(mesh: Mesh) -> bool:
    return bool(mesh.devices.flat[0].platform == "cpu")


def constrain_cache(cache: Arrays, mesh: Mesh) -> Arrays:
    """For arrays that start with `[rows, heads]`."""
    placed: Arrays = jax.tree.map(lambda x: constrain(x, mesh, DATA, MODEL), cache)
    return placed


def replicate(values: Arrays, mesh: Mesh) -> Arrays:
    """Puts on every device what every process already has."""
    everywhere = sharding(mesh, ())
    placed: Arrays = jax.tree.map(
        lambda x: jax.make_array_from_callback(np.shape(x), everywhere, np.asarray(x).__getitem__),
        values,
    )
    return placed
