"""Skeletons, which declare each weight's checkpoint name, shape, sharding and initial value.

A model is first built with a `Tensor` in the place of every array. Loading, initialising,
exporting and sizing are then maps over that skeleton.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from ddtree_jax.errors import InputError
from ddtree_jax.layers.checkpoint import Checkpoint
from ddtree_jax.ops.mesh import MODEL, sharding

Model = TypeVar("Model")
Index = tuple[slice, ...]


def static(**details: Any) -> Any:
    """Declares a static field: part of the pytree's structure, and not one of its arrays."""
    return struct.field(pytree_node=False, **details)


class Source(Protocol):
    """Anything that tensors can be read from by their names in a checkpoint."""

    def read(self, name: str, shape: tuple[int, ...], index: Index) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Tensor:
    """The declaration of one array, which stands in its place in a skeleton.

    Attributes:
        name: Its name in the checkpoint.
        split: The dimension that is sharded over the mesh's model axis.
        fill: The initial values, broadcast to the shape; random if None.
        dtype: Its dtype, if that is not the model's.
    """

    name: str
    shape: tuple[int, ...]
    split: int | None = None
    fill: float | tuple[Any, ...] | None = None
    dtype: DTypeLike | None = None

    def read(self, source: Source, index: Index) -> np.ndarray:
        return source.read(self.name, self.shape, index)

    def published(self, array: Any) -> Iterator[tuple[str, Any]]:
        """The inverse of `read`: stored tensors by name, with 0 where `array` holds no part."""
        yield self.name, array

    @property
    def stored_names(self) -> list[str]:
        return [self.name]

    @property
    def joins(self) -> tuple["Tensor", ...]:
        """The original declarations that were fused into this one."""
        return (self,)

    def unjoined(self, array: Any) -> Iterator[tuple["Tensor", Any]]:
        yield self, array

    def placement(self, mesh: Mesh) -> NamedSharding:
        axes = [MODEL if axis == self.split else None for axis in range(len(self.shape))]
        return sharding(mesh, self.shape, *axes)


def _along(index: Index, axis: int, part: Any) -> Index:
    return (*index[:axis], part, *index[axis + 1 :])


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection(Tensor):
    """Some of a stored tensor's entries along one dimension, in any order and with repeats."""

    whole: Tensor
    axis: int
    entries: tuple[int, ...]

    def read(self, source: Source, index: Index) -> np.ndarray:
        wanted = np.array(self.entries[index[self.axis]])
        span = slice(int(wanted.min()), int(wanted.max()) + 1)
        part = self.whole.read(source, _along(index, self.axis, span))
        return part.take(wanted - span.start, self.axis)

    def published(self, array: Any) -> Iterator[tuple[str, Any]]:
        places = np.full(self.whole.shape[self.axis], len(self.entries))  # past the end
        places[list(self.entries)] = np.arange(len(self.entries))
        return self.whole.published(jnp.take(array, places, self.axis, mode="fill", fill_value=0))


def select(whole: Tensor, entries: np.ndarray, axis: int = 0) -> Tensor:
    if not whole.shape or np.array_equal(entries, np.arange(whole.shape[axis])):
        return whole
    shape = _resized(whole.shape, axis, len(entries))
    details = (whole.name, shape, whole.split, whole.fill, whole.dtype)
    return Selection(*details, whole=whole, axis=axis, entries=tuple(entries.tolist()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stack(Tensor):
    """Stored tensors of one shape, along a new first dimension."""

    parts: tuple[Tensor, ...]

    @property
    def stored_names(self) -> list[str]:
        return [part.name for part in self.parts]

    def read(self, source: Source, index: Index) -> np.ndarray:
        return np.stack([part.read(source, index[1:]) for part in self.parts[index[0]]])

    def published(self, array: Any) -> Iterator[tuple[str, Any]]:
        for number, part in enumerate(self.parts):
            yield from part.published(array[number])


def stack(*parts: Tensor) -> Tensor:
    first = parts[0]
    split = None if first.split is None else first.split + 1
    return Stack(
        first.name, (len(parts), *first.shape), split, first.fill, first.dtype, parts=parts
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Concatenation(Tensor):
    """Stored tensors, concatenated along a dimension that is not sharded."""

    parts: tuple[Tensor, ...]
    axis: int

    @property
    def stored_names(self) -> list[str]:
        return [name for part in self.parts for name in part.stored_names]

    def read(self, source: Source, index: Index) -> np.ndarray:
        whole = _along(index, self.axis, slice(None))
        return np.concatenate([part.read(source, whole) for part in self.parts], self.axis)

    def published(self, array: Any) -> Iterator[tuple[str, Any]]:
        for part, values in self.unjoined(array):
            yield from part.published(values)

    @property
    def joins(self) -> tuple[Tensor, ...]:
        return self.parts

    def unjoined(self, array: Any) -> Iterator[tuple[Tensor, Any]]:
        ends = np.cumsum([part.shape[self.axis] for part in self.parts])
        return zip(self.parts, jnp.split(array, ends[:-1], self.axis), strict=True)


def concatenate(parts: Sequence[Any], axis: int) -> Any:
    """Joins the declarations of a skeleton, or the arrays of a loaded model."""
    if not isinstance(first := parts[0], Tensor):
        return jnp.concatenate(parts, axis)
    axis %= len(first.shape)
    shape = _resized(first.shape, axis, sum(part.shape[axis] for part in parts))
    split = None if first.split == axis else first.split
    details = (first.name, shape, split, first.fill, first.dtype)
    return Concatenation(*details, parts=tuple(parts), axis=axis)


class Formats(Protocol):
    """The quantised formats that a config allows. Each method gives None for a dense weight."""

    def weight(self, scope: "Scope", outputs: int, inputs: int, split: int | None) -> Any: ...

    def stack(self, scope: "Scope", name: str, shape: tuple[int, int, int], split: int) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Scope:
    """Where in a checkpoint, and for which mesh, a layer is being declared.

    `scope / "name"` is the scope of a part, whose tensors' names then start with `name.`.

    Attributes:
        checkpoint: Decides between the layouts that the config allows. None gives the simplest.
        formats: The quantised formats; None if the checkpoint is not quantised.
    """

    mesh: Mesh
    checkpoint: Checkpoint | None = None
    formats: Formats | None = None
    prefix: str = ""

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        return self.checkpoint.shape(self.prefix + name) if self.checkpoint else None

    def skip(self, *prefixes: str) -> None:
        if self.checkpoint:
            self.checkpoint.skip(prefixes)

    def __truediv__(self, name: str | int) -> "Scope":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int, **details: Any) -> Any:
        """Declares an array. `details` are `split`, `fill` and `dtype`, as in `Tensor`."""
        return Tensor(self.prefix + name, shape, **details)


def each_part(model: Model, kind: type, change: Callable[[Any], Any]) -> Model:
    """The model with `change` applied to every part that is an instance of `kind`."""
    changed: Model = jax.tree.map(
        lambda node: change(node) if isinstance(node, kind) else node,
        model,
        is_leaf=lambda node: isinstance(node, kind),
    )
    return changed


def require_castable(name: str, stored: np.dtype, wanted: np.dtype) -> None:
    """Refuses a stored tensor whose dtype may not be cast to the wanted one."""
    if 1 in (stored.itemsize, wanted.itemsize):
        # A dtype of one byte holds quantised codes, which mean nothing in another dtype.
        is_castable = stored == wanted
    else:
        is_castable = jnp.issubdtype(stored, jnp.floating) == jnp.issubdtype(wanted, jnp.floating)
    if not is_castable:
        raise InputError(
            f"{name} is {stored}, which config.json does not explain; use the config that came "
            "with these weights"
        )


def read_part(tensor: Tensor, source: Source, index: Any, dtype: DTypeLike = "f") -> np.ndarray:
    """Reads a slice of a tensor, in its declared dtype if it has one, or else in `dtype`."""
    values, wanted = tensor.read(source, index), np.dtype(tensor.dtype or dtype)
    require_castable(tensor.name, values.dtype, wanted)
    return values.astype(wanted, order="C", copy=False)


def load(skeleton: Model, checkpoint: Checkpoint, mesh: Mesh, dtype: DTypeLike) -> Model:
    """Loads a skeleton's weights from a checkpoint. Each device reads only its own shard."""

    def read(tensor: Tensor) -> jax.Array:
        part = functools.partial(read_part, tensor, checkpoint, dtype=dtype)
        return jax.make_array_from_callback(tensor.shape, tensor.placement(mesh), part)

    model = jax.tree.map(read, skeleton)
    if checkpoint.unread:
        raise InputError(
            f"{checkpoint.folder} has {len(checkpoint.unread)} tensor(s) that its config.json does "
            f"not explain, such as {min(checkpoint.unread)}; use the config that came with them"
        )
    return model


def initialise(skeleton: Model, seed: int, mesh: Mesh, dtype: DTypeLike, like: Any = ()) -> Model:
    """Random weights, the same on any mesh. A matrix scales its input by about a half.

    A tensor that the skeleton `like` has too gets the values that it would get there.
    """
    tensors, structure = jax.tree.flatten(skeleton)
    shared = {tensor.name: number for number, tensor in enumerate(jax.tree.leaves(like))}

    def first_value(number: int, tensor: Tensor) -> jax.Array:
        if tensor.fill is None:
            number = shared.get(tensor.name, len(shared) + number)
            values = np.random.default_rng([seed, number]).standard_normal(tensor.shape, np.float32)
            values *= 0.5 / math.sqrt(math.prod(tensor.shape[-1:]))
        else:
            values = np.full(tensor.shape, tensor.fill, np.float32)
        typed = values.astype(tensor.dtype or dtype)
        return jax.make_array_from_callback(tensor.shape, tensor.placement(mesh), typed.__getitem__)

    model: Model = jax.tree.unflatten(
        structure, [first_value(*pair) for pair in enumerate(tensors)]
    )
    return model


def abstract(skeleton: Model, mesh: Mesh, dtype: DTypeLike) -> Model:
    """The model as shapes and shardings, which is enough to compile and uses no memory."""
    model: Model = jax.tree.map(
        lambda t: jax.ShapeDtypeStruct(t.shape, t.dtype or dtype, sharding=t.placement(mesh)),
        skeleton,
    )
    return model
