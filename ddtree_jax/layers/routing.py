"""MoE routers, which choose each token's experts and the weights of their outputs."""

import dataclasses
from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.skeleton import Scope, static
from ddtree_jax.layers.weights.weight import Dense
from ddtree_jax.ops.same_bits import divided, exp, sigmoid, sum_in_pairs

Routes = tuple[Float[Array, "*tokens chosen"], Int[Array, "*tokens chosen"]]
"""The routing weights, in float32, and the indices of the chosen experts."""


def declare_scorer(scope: Scope, outputs: int, inputs: int, bias: bool = False) -> Linear:
    """Declares a projection whose outputs decide a top-k, and which is never quantised to int8."""
    linear = Linear.declare(scope, outputs, inputs, bias=bias)
    if isinstance(linear.weight, Dense):
        return linear.replace(weight=linear.weight.replace(never_quantised=True))
    return linear


class Router(struct.PyTreeNode):
    """A router that takes the top `chosen` experts, weighted by a softmax of the scores.

    Attributes:
        normalise: Whether the chosen experts' weights are scaled to sum to 1.
    """

    scorer: Linear
    chosen: int = static()
    normalise: bool = static()

    def __call__(self, x: Float[Array, "*tokens hidden"]) -> Routes:
        scores = self.scorer.in_float32(x)
        best, chosen = lax.top_k(scores, self.chosen)
        weights, rivals = (
            exp(x - best[..., :1]) for x in (best, best if self.normalise else scores)
        )
        return divided(weights, sum_in_pairs(rivals, -1)), chosen


class GroupedRouter(Router):
    """DeepSeek-V3's router (arXiv 2412.19437): sigmoid weights, from the best groups of experts.

    Attributes:
        preference: A bias that counts in the choice of experts, but not in their weights.
    """

    _: dataclasses.KW_ONLY
    preference: Float[Array, " experts"]
    groups: int = static()
    kept_groups: int = static()
    scale: float = static()

    @classmethod
    def declare(
        cls,
        scope: Scope,
        hidden: int,
        count: int,
        *,
        chosen: int,
        normalise: bool,
        groups: int,
        kept_groups: int,
        scale: float,
    ) -> Self:
        if not 1 <= kept_groups <= groups or count % groups or count < 2 * groups:
            raise ValueError(
                f"{count} experts do not make n_group = {groups} equal groups of two or more, of "
                f"which topk_group = {kept_groups} are kept"
            )
        if chosen > count // groups * kept_groups:
            raise ValueError(f"topk_group = {kept_groups} groups do not hold {chosen} experts")
        preference = scope.tensor("e_score_correction_bias", count, fill=0.0, dtype=jnp.float32)
        scorer = declare_scorer(scope, count, hidden)
        return cls(
            scorer,
            chosen,
            normalise,
            preference=preference,
            groups=groups,
            kept_groups=kept_groups,
            scale=scale,
        )

    def __call__(self, x: Float[Array, "*tokens hidden"]) -> Routes:
        affinity = sigmoid(self.scorer.in_float32(x))
        _, chosen = lax.top_k(self._in_best_groups(affinity + self.preference), self.chosen)
        weights = jnp.take_along_axis(affinity, chosen, -1)
        if self.normalise:
            weights = divided(weights, sum_in_pairs(weights, -1) + 1e-20)
        return weights * self.scale, chosen

    def _in_best_groups(self, scores: Float[Array, "*tokens experts"]) -> Array:
        """Sets scores outside the best groups to -inf. A group scores the sum of its top two."""
        if self.kept_groups == self.groups:
            return scores
        grouped = scores.reshape(*scores.shape[:-1], self.groups, -1)
        is_best = jnp.arange(grouped.shape[-1]) == grouped.argmax(-1, keepdims=True)
        best_two = grouped.max(-1) + jnp.where(is_best, -jnp.inf, grouped).max(-1)
        _, kept = lax.top_k(best_two, self.kept_groups)
        is_kept = (kept[..., None] == jnp.arange(self.groups)).any(-2)
        return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(scores.shape)
