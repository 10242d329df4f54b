"""The RMS norm layer."""

from typing import Self

from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.ops.norm import Norm


class RmsNorm(Norm):
    """RMS normalisation, which scales by `offset + weight`."""

    @classmethod
    def declare(
        cls, scope: Scope, channels: int, epsilon: float = 1e-6, offset: float = 0.0
    ) -> Self:
        return cls(scope.tensor("weight", channels, fill=1 - offset), epsilon, offset)
