"""A weight's name, shape, placement and first value, declared once.

A model is first built with a `Tensor` in the place of every array. Loading, initialising,
exporting and sizing are then maps over that skeleton.
"""

import dataclasses
import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from ddtree_jax.errors import InputError
from ddtree_jax.models.checkpoint import Checkpoint
from ddtree_jax.models.mesh import MODEL, sharding

Model = TypeVar("Model")
Index = tuple[slice, ...]


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Stands for an array in a skeleton.

    Attributes:
        name: In the checkpoint.
        split: The dimension that is split over the model axis.
        fill: The first values, broadcast to the shape; random if None.
        dtype: If not the model's.
    """

    name: str
    shape: tuple[int, ...]
    split: int | None = None
    fill: float | tuple[Any, ...] | None = None
    dtype: DTypeLike | None = None

    def read(self, checkpoint: Checkpoint, index: Index) -> np.ndarray:
        return checkpoint.read(self.name, self.shape, index)

    def placement(self, mesh: Mesh) -> NamedSharding:
        axes = [MODEL if axis == self.split else None for axis in range(len(self.shape))]
        return sharding(mesh, self.shape, *axes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection(Tensor):
    """Some of a stored tensor's entries along one dimension, in any order."""

    source: Tensor
    axis: int
    entries: tuple[int, ...]

    def read(self, checkpoint: Checkpoint, index: Index) -> np.ndarray:
        wanted = np.array(self.entries[index[self.axis]])
        span = slice(int(wanted.min()), int(wanted.max()) + 1)
        part = self.source.read(checkpoint, (*index[: self.axis], span, *index[self.axis + 1 :]))
        return part.take(wanted - span.start, self.axis)


def select(source: Tensor, entries: np.ndarray, axis: int = 0) -> Tensor:
    if not source.shape or np.array_equal(entries, np.arange(source.shape[axis])):
        return source
    shape = (*source.shape[:axis], len(entries), *source.shape[axis + 1 :])
    return Selection(
        *(source.name, shape, source.split, source.fill, source.dtype),
        source=source,
        axis=axis,
        entries=tuple(entries.tolist()),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stack(Tensor):
    """Stored tensors of one shape, along a new first dimension."""

    sources: tuple[Tensor, ...]

    def read(self, checkpoint: Checkpoint, index: Index) -> np.ndarray:
        return np.stack([source.read(checkpoint, index[1:]) for source in self.sources[index[0]]])


def stack(*sources: Tensor) -> Tensor:
    first = sources[0]
    split = None if first.split is None else first.split + 1
    shape = (len(sources), *first.shape)
    return Stack(first.name, shape, split, first.fill, first.dtype, sources=sources)


@dataclasses.dataclass(frozen=True)
class Scope:
    """Where in a checkpoint, and for which mesh, a layer is being declared.

    Attributes:
        checkpoint: Decides between layouts that the config allows. None gives the plainest.
        fp8_block: Set if the config names a quantisation: the block that a scale may cover.
    """

    mesh: Mesh
    checkpoint: Checkpoint | None = None
    fp8_block: tuple[int, int] | None = None
    prefix: str = ""

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        return self.checkpoint.shape(self.prefix + name) if self.checkpoint else None

    def is_bfloat16(self, name: str) -> bool:
        return self.checkpoint is not None and self.checkpoint.is_bfloat16(self.prefix + name)

    def skip(self, *prefixes: str) -> None:
        if self.checkpoint:
            self.checkpoint.skip(prefixes)

    def __truediv__(self, name: str | int) -> "Scope":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int, **details: Any) -> Any:
        """Typed as `Any`, since it goes where an array will be."""
        return Tensor(self.prefix + name, shape, **details)


def _convertible(stored: np.dtype, wanted: np.dtype) -> bool:
    """Single bytes are codes, which mean nothing in another type."""
    if 1 in (stored.itemsize, wanted.itemsize):
        return stored == wanted
    return jnp.issubdtype(stored, jnp.floating) == jnp.issubdtype(wanted, jnp.floating)


def load(skeleton: Model, checkpoint: Checkpoint, mesh: Mesh, dtype: DTypeLike) -> Model:
    """Each device reads only its own part."""

    def read(tensor: Tensor) -> jax.Array:
        def part(index: Any) -> np.ndarray:
            values = tensor.read(checkpoint, index)
            wanted = np.dtype(tensor.dtype or dtype)
            if not _convertible(values.dtype, wanted):
                raise InputError(
                    f"{tensor.name} in {checkpoint.folder} is {values.dtype}, which config.json "
                    "does not explain; use the config that came with these weights"
                )
            return values.astype(wanted, order="C", copy=False)

        return jax.make_array_from_callback(tensor.shape, tensor.placement(mesh), part)

    model = jax.tree.map(read, skeleton)
    if checkpoint.unread:
        raise InputError(
            f"{checkpoint.folder} has {len(checkpoint.unread)} tensor(s) that its config.json does "
            f"not explain, such as {min(checkpoint.unread)}; use the config that came with them"
        )
    return model


def initialise(skeleton: Model, seed: int, mesh: Mesh, dtype: DTypeLike) -> Model:
    """Random weights, the same on any mesh. A matrix shrinks its input by about a half."""
    tensors, structure = jax.tree.flatten(skeleton)

    def first_value(number: int, tensor: Tensor) -> jax.Array:
        if tensor.fill is None:
            values = np.random.default_rng([seed, number]).standard_normal(tensor.shape, np.float32)
            values *= 0.5 / math.sqrt(tensor.shape[-1])
        else:
            values = np.full(tensor.shape, tensor.fill, np.float32)
        typed = values.astype(tensor.dtype or dtype)
        return jax.make_array_from_callback(tensor.shape, tensor.placement(mesh), typed.__getitem__)

    model: Model = jax.tree.unflatten(
        structure, [first_value(*pair) for pair in enumerate(tensors)]
    )
    return model


def abstract(skeleton: Model, mesh: Mesh, dtype: DTypeLike) -> Model:
    """Shapes and placements alone: enough to compile, with no memory used."""
    model: Model = jax.tree.map(
        lambda t: jax.ShapeDtypeStruct(t.shape, t.dtype or dtype, sharding=t.placement(mesh)),
        skeleton,
    )
    return model
