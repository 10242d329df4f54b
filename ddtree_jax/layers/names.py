"""A model's weights by their published names, whatever its layout in memory."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, UInt32

from ddtree_jax.files.storage import digest
from ddtree_jax.layers.skeleton import Index, Model, Tensor


@dataclasses.dataclass(frozen=True)
class Names:
    """Which `Tensor` each array of a model stands for.

    Attributes:
        tensors: By their paths in the model.
        declared: The same, in the order of their declaration and before any were joined.
        summary: All that `jit` compares in each call.
    """

    tensors: Mapping[str, Tensor] = dataclasses.field(compare=False, repr=False)
    declared: tuple[Tensor, ...] = dataclasses.field(compare=False, repr=False)
    summary: str

    @classmethod
    def of(cls, skeleton: Any, declared: Any = None) -> Self:
        tensors = dict(_by_path(skeleton))
        summary = digest([(path, tensor.name, tensor.shape) for path, tensor in tensors.items()])
        parts = (part for tensor in jax.tree.leaves(declared or skeleton) for part in tensor.joins)
        return cls(tensors, tuple(parts), summary)

    def arrays(self, model: Any) -> Iterator[tuple[Tensor, Any]]:
        """An array that was put in after the declaration goes by its path."""
        for path, array in _by_path(model):
            yield self.tensors.get(path) or Tensor(path, array.shape), array

    def published(self, model: Any) -> dict[str, Any]:
        """Of the model, or of anything in its form, such as an optimiser's moments."""
        whole: dict[str, Any] = {}
        for tensor, array in self.arrays(model):
            for name, part in tensor.published(array):
                whole[name] = whole[name] + part if name in whole else part
        return whole

    def assembled(self, like: Model, published: Mapping[str, Any]) -> Model:
        """The inverse of `published`. An array that is stored as it lies stays on its devices."""
        arrays = [
            published[tensor.name]
            if type(tensor) is Tensor
            else tensor.read(_InMemory(published), (slice(None),) * len(tensor.shape))
            for tensor, _ in self.arrays(like)
        ]
        model: Model = jax.tree.unflatten(jax.tree.structure(like), arrays)
        return model

    def checksums(self, model: Any) -> dict[str, int]:
        """Of every weight as bfloat16, so the same in any arithmetic and on any mesh."""
        sums: dict[str, int] = {}
        for tensor, array in self.arrays(model):
            for name, part in tensor.published(array):
                sums[name] = (sums.get(name, 0) + int(_checksum(part))) % 2**32
        return sums


@dataclasses.dataclass(frozen=True)
class _InMemory:
    published: Mapping[str, Any]

    def read(self, name: str, shape: tuple[int, ...], index: Index) -> Any:
        return jax.device_get(self.published[name])[index]


def _by_path(model: Any) -> Iterator[tuple[str, Any]]:
    for path, leaf in jax.tree.leaves_with_path(model):
        yield jax.tree_util.keystr(path, simple=True, separator="."), leaf


def _scrambled(words: UInt32[Array, " *shape"]) -> UInt32[Array, " *shape"]:
    """MurmurHash3's finaliser: one to one, and 0 stays 0."""
    words = (words ^ words >> 16) * jnp.uint32(0x85EBCA6B)
    words = (words ^ words >> 13) * jnp.uint32(0xC2B2AE35)
    return words ^ words >> 16


@jax.jit
def _checksum(values: Array) -> UInt32[Array, ""]:
    """In integers, so that no order of summation changes it. A 0 adds nothing, so parts add up."""
    if jnp.issubdtype(values.dtype, jnp.floating):
        values = lax.bitcast_convert_type(values.astype(jnp.bfloat16), jnp.uint16)
    place = functools.reduce(
        lambda so_far, axis: _scrambled(so_far + lax.broadcasted_iota("u4", values.shape, axis)),
        range(values.ndim),
        jnp.uint32(1),
    )
    return (_scrambled(values.astype(jnp.uint32)) * (place | 1)).sum()
