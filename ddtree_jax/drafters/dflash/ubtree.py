"""A DFlash2 drafter whose codebooks are learnt as functions of the target's embedding.

This follows UBTree (arXiv 2609.39972). A row of an ordinary codebook is trained only where its
token occurs. Here all tokens share the weights, so a rare token gets the codes of similar ones.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from ddtree_jax.drafters.dflash.dflash2 import CandidateSelector, DFlash2
from ddtree_jax.drafters.dflash.model import Caches, DFlash
from ddtree_jax.drafters.protocol import Anchors, Prediction
from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.names import Names
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.ops.norm import Norm, normalise_in_xla
from ddtree_jax.targets.target import Target
from ddtree_jax.tree.draft import Draft

_WIDTH_OVER_RANK = 4


class Codebook(struct.PyTreeNode):
    """An MLP over the target's `embedding`, which is indexed by token ids like a table."""

    up: Linear
    down: Linear
    embedding: Linear | None = None

    @classmethod
    def declare(cls, scope: Scope, hidden: int, rank: int, fill: float | None) -> Self:
        width = _WIDTH_OVER_RANK * rank
        down = Linear.declare(scope / "down_proj", rank, width)
        filled = jax.tree.map(lambda tensor: dataclasses.replace(tensor, fill=fill), down)
        return cls(Linear.declare(scope / "up_proj", width, hidden), filled)

    def __getitem__(self, tokens: Int[Array, " *tokens"]) -> Float[Array, "*tokens rank"]:
        assert self.embedding is not None
        rows = self.embedding.rows(tokens, jax.tree.leaves(self.up)[0].dtype)
        unit = normalise_in_xla(rows, Norm(jnp.ones(rows.shape[-1]), 1e-12))
        return self.down(jax.nn.silu(self.up(unit)))


class UBTree(DFlash2):
    """The form in which the drafter is trained. `for_decoding` turns it into a `DFlash2`."""

    kind = "ubtree"

    @classmethod
    def recognises(cls, raw: Mapping[str, Any]) -> bool:
        return False

    @classmethod
    def declare(cls, config: Any, scope: Scope, **more: Any) -> Self:
        drafter, own = super().declare(config, scope, **more), scope / "candidate_selector"
        sizes = (config.hidden_size, config.selector_rank)
        selector = drafter.selector.replace(
            predecessors=Codebook.declare(own / "predecessor_mlp", *sizes, fill=None),
            successors=Codebook.declare(own / "successor_mlp", *sizes, fill=0.0),
        )
        return drafter.replace(selector=selector)

    def _selector_for(self, target: Target) -> CandidateSelector:
        before, after = (
            cast(Codebook, book).replace(embedding=target.embedding)
            for book in (self.selector.predecessors, self.selector.successors)
        )
        return self.selector.replace(predecessors=before, successors=after)

    def read_out(self, target: Target, states: Array, blank: Draft) -> Draft:
        return self.for_decoding(target).read_out(target, states, blank)

    def predict(self, target: Target, cache: Caches, anchors: Anchors, path: Array) -> Prediction:
        """The prediction for training, in which the selector scores every token.

        That takes only matmuls, with no sort and no scatter.
        """
        prediction = DFlash.predict(self, target, cache, anchors, path)
        selector = self._selector_for(target)
        left = selector.predecessors[path[..., :-1]] * selector.projection(prediction.hidden)
        return prediction._replace(given_path=(left, selector.successors.__getitem__))

    def for_decoding(self, target: Target) -> DFlash2:
        selector, tokens = self._selector_for(target), jnp.arange(self.config.vocab_size)
        tables = selector.replace(
            predecessors=selector.predecessors[tokens], successors=selector.successors[tokens]
        )
        names = Names.of(DFlash2.declare(self.config, Scope(target.mesh)))
        fields: dict[str, Any] = vars(self) | {"selector": tables, "names": names}
        return DFlash2(**fields)
