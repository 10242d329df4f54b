"""Chooses how many nodes of each row's tree a round verifies, from the drafter's confidence.

A node adds its probability of being accepted to the round's expected tokens. It is worth verifying
if that exceeds what the engine would otherwise produce in the time that it costs: the long-run
tokens a second, times the seconds of one more token. Across a batch, that takes the best few of all
rows' nodes. The rule is HybridSpec's (arXiv 2611.04055), applied to trees as in SpecPilot (arXiv
2611.02501).
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ddtree_jax.tree import Tree
from ddtree_jax.tree.top_k import top_k

# The calibration is linear between knots at the log-probabilities 0, -0.5, -1 and so on.
_KNOTS, _KNOT_SPACING = 12, 0.5
# How many expected acceptances it takes for a knot's own record to count as much as its prior.
_PRIOR_WEIGHT = 4.0
# A record is forgotten over about this many rounds: with drafts, and of plain decoding.
_MEMORY, _PLAIN_MEMORY = 128, 512


class Acceptance(struct.PyTreeNode):
    """Exponentially decaying counts of the drafts that recent rounds verified and accepted.

    Attributes:
        hits, expected: At each knot, how many nodes were right, and how many the scores predicted.
        rounds: The number of rounds with drafts.
        accepted, nodes: Summed over those rounds, the mean row's accepted and verified drafts.
    """

    hits: Float[Array, " knots"]
    expected: Float[Array, " knots"]
    rounds: Float[Array, ""]
    accepted: Float[Array, ""]
    nodes: Float[Array, ""]

    @classmethod
    def empty(cls) -> Self:
        columns: list[Any] = [np.zeros(shape, np.float32) for shape in (_KNOTS, _KNOTS, (), (), ())]
        return cls(*columns)

    def after_drafts(self, rounds: Any, accepted: Any, nodes: Any) -> Self:
        """The record after some more rounds, given the mean row's drafts in each."""
        faded = self._faded(rounds / _MEMORY)
        return faded.replace(
            rounds=faded.rounds + rounds,
            accepted=faded.accepted + rounds * accepted,
            nodes=faded.nodes + rounds * nodes,
        )

    def after_plain(self, rounds: int) -> Self:
        return self._faded(rounds / _PLAIN_MEMORY)

    def _faded(self, share: Any) -> Self:
        faded: Self = jax.tree.map(lambda x: x / (1 + share), self)
        return faded

    def correction(self, log_prob: Array) -> Array:
        """By what factor nodes of this score have been accepted more often than it says."""
        overall = (self.hits.sum() + _PRIOR_WEIGHT) / (self.expected.sum() + _PRIOR_WEIGHT)
        at_knots = (self.hits + _PRIOR_WEIGHT * overall) / (self.expected + _PRIOR_WEIGHT)
        return (_nearness(log_prob) * at_knots).sum(-1)


def _nearness(log_prob: Array) -> Float[Array, "*nodes knots"]:
    """The weights of the knots, for interpolating at each score."""
    place = jnp.clip(-log_prob / _KNOT_SPACING, 0, _KNOTS - 1)
    return jnp.maximum(1 - jnp.abs(place[..., None] - jnp.arange(_KNOTS)), 0)


def _scores(tree: Tree) -> Float[Array, "rows nodes"]:
    """The nodes' log-probabilities, with -inf for padding and for NaN."""
    is_usable = tree.valid & ~jnp.isnan(tree.log_prob)
    return jnp.where(is_usable, jnp.minimum(tree.log_prob, 0), -jnp.inf).astype(jnp.float32)


class Sizing(struct.PyTreeNode):
    """All that decides the sizes of a round's trees, which must list their nodes best first.

    Attributes:
        seconds: The time of a round, for each number of tokens that one group of rows can verify.
    """

    seconds: Float[Array, " tokens_plus_1"]
    acceptance: Acceptance

    @property
    def tokens(self) -> int:
        """The most tokens of a group, its rows' roots included."""
        return len(self.seconds) - 1

    def _cost(self, tokens: Array) -> Array:
        return jnp.take(self.seconds, jnp.round(tokens).astype(jnp.int32), mode="clip")

    def _usual(self, live: Array) -> tuple[Array, Array]:
        """The recent tokens a second and tokens verified in a round, for `live` rows."""
        seen = self.acceptance
        # Before any round, one is assumed in which a row had two drafts and accepted one.
        accepted = (seen.accepted + 1) / (seen.rounds + 1)
        nodes = (seen.nodes + 2) / (seen.rounds + 1)
        return live * (1 + accepted) / self._cost(live * (1 + nodes)), live * (1 + nodes)

    def floor(self, running: Bool[Array, " rows"], groups: int) -> Float[Array, " rows"]:
        """The score below which no node but a tree's first is considered, or need be grown."""
        live = jnp.ceil(running.sum() / groups)
        rate, tokens = self._usual(live)
        most = jnp.minimum(jnp.round(2 * tokens), self.tokens)
        price = rate * (self._cost(most) - self._cost(live)) / jnp.maximum(most - live, 1)
        score = jnp.log(jnp.maximum(price, 1e-9))
        return jnp.where(running, score - jnp.log(self.acceptance.correction(score)), jnp.inf)

    def _candidates(self, tree: Tree, running: Array, groups: int) -> Bool[Array, "rows nodes"]:
        nodes, scores = jnp.arange(tree.token.shape[1]), _scores(tree)
        is_high = (nodes == 1) | (scores >= self.floor(running, groups)[:, None])
        return (nodes > 0) & is_high & tree.valid & running[:, None]

    def counts(self, tree: Tree, running: Bool[Array, " rows"], groups: int) -> Int[Array, " rows"]:
        """How many leading nodes of each tree to verify, the root included."""
        (rows, width), scores = tree.token.shape, _scores(tree)
        chances = jnp.minimum(jnp.exp(scores) * self.acceptance.correction(scores), 1)
        chances = jnp.where(self._candidates(tree, running, groups), chances, -1)

        def of_group(chances: Array, live: Array) -> Array:
            best, index = top_k(chances, min(self.tokens, len(chances)))
            # Entry `n` is for verifying the best `n` drafts.
            gains = jnp.pad(best, (1, 0))
            tokens = live + jnp.arange(len(gains))
            profits = gains.cumsum() - self._usual(live)[0] * self._cost(tokens)
            taken = jnp.where((gains >= 0) & (tokens <= self.tokens), profits, -jnp.inf).argmax()
            row = jnp.where(jnp.arange(len(index)) < taken, index // width, -1)
            return (row == jnp.arange(rows // groups)[:, None]).sum(-1)

        each = (chances.reshape(groups, -1), running.reshape(groups, -1).sum(-1))
        return (running + jax.vmap(of_group)(*each).ravel()).astype(jnp.int32)

    def after(
        self,
        tree: Tree,
        counts: Int[Array, " rows"],
        choice: Int[Array, "rows nodes"],
        path: Int[Array, "rows path"],
        goes_on: Bool[Array, " rows"],
        groups: int,
    ) -> Self:
        """The sizing once it has learnt from a round.

        Any candidate whose parent was verified has a known outcome, even if it was not verified.

        Args:
            choice: The target's token after each node; only those of accepted nodes are read.
            path: The accepted nodes, padded with the root.
            goes_on: The rows to learn from. One that has ended may have had its path cut short.
        """
        parent, scores = jnp.maximum(tree.parent, 0), _scores(tree)
        is_accepted = (path[..., None] == jnp.arange(parent.shape[1])).any(1)
        is_known = self._candidates(tree, counts > 0, groups) & (parent < counts[:, None])
        next_token = jnp.take_along_axis(jnp.where(is_accepted, choice, -1), parent, axis=1)
        weights = (is_known & goes_on[:, None])[..., None] * _nearness(scores)

        def total(x: Array) -> Array:
            return (weights * x[..., None]).sum((0, 1))

        def mean(x: Array) -> Array:
            return jnp.where(goes_on, x - 1, 0).sum() / jnp.maximum(goes_on.sum(), 1)

        rounds = goes_on.any().astype(jnp.float32)
        seen = self.acceptance.after_drafts(rounds, mean(is_accepted.sum(-1)), mean(counts))
        hits, expected = total(tree.token == next_token), total(jnp.exp(scores))
        return self.replace(
            acceptance=seen.replace(hits=seen.hits + hits, expected=seen.expected + expected)
        )


def best_first(tree: Tree, by_score: bool) -> Tree:
    """One row's tree with its padding last, and if `by_score`, its nodes in descending score."""
    key = jnp.zeros(len(tree.token))
    if by_score:  # No node may come before an ancestor, whatever its shape has scored it.
        key = jnp.where(tree.ancestors(), jnp.maximum(_scores(tree), -1e30), 0).min(-1)
    order = jnp.argsort(jnp.where(tree.valid, -key, jnp.inf), stable=True)
    moved: Tree = jax.tree.map(lambda x: x[order], tree)
    parent = jnp.where(moved.parent < 0, -1, jnp.argsort(order)[moved.parent])
    return moved.replace(parent=parent.astype(tree.parent.dtype))
