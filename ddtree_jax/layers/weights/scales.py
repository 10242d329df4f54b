"""What the formats with a scale for each group of inputs share: fusing, and the scales' layout."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Array

from ddtree_jax.layers.skeleton import Scope, Tensor, concatenate, select
from ddtree_jax.layers.weights.weight import Weight
from ddtree_jax.ops.mesh import MODEL
from ddtree_jax.pallas.matmul.formats import SCALE_BYTES


class GroupScaled(Weight):
    """A weight of quantised codes, with a scale for every `group` consecutive inputs.

    A format defines `group`, as a field or as a property.
    """

    codes: Array
    scales: Array

    def joined(self, others: Sequence[Weight]) -> Self | None:
        parts: list[Any] = [self, *others]
        if any(type(weight) is not type(self) for weight in others):
            return None
        if len({(weight.group, np.dtype(weight.scales.dtype)) for weight in parts}) > 1:
            return None
        return self.replace(
            codes=concatenate([weight.codes for weight in parts], axis=-2),
            scales=concatenate([weight.scales for weight in parts], axis=-2),
        )


def split_of_scales(scope: Scope, split: int | None, inputs: int, group: int) -> int | None:
    """The scales' sharded dimension: `split`, or None if a group would span two devices."""
    return None if split == 1 and inputs % (group * scope.mesh.shape[MODEL]) else split


def filled(tensor: Tensor, row_bytes: int = SCALE_BYTES, repeats: int = 1, shares: int = 1) -> Any:
    """Declares `tensor` with each column repeated `repeats` times, and with padding.

    The padding brings each of a row's `shares` equal shards to a multiple of `row_bytes`.
    """
    count = tensor.shape[-1] * repeats // shares
    spare = -count % (row_bytes // np.dtype(tensor.dtype).itemsize)
    columns = count * np.arange(shares)[:, None] + np.arange(count + spare).clip(max=count - 1)
    return select(tensor, columns.ravel() // repeats, axis=len(tensor.shape) - 1)
