"""Losses: small functions of each slot's scores, which are found without the full logits."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ddtree_jax.models.linear import Linear
from ddtree_jax.tree.draft import top_k

PerSlot = Float[Array, "rows blocks slots"]

VOCABULARY_BLOCK = 8192


class Scores(NamedTuple):
    """How the drafter did in each slot after the root.

    Attributes:
        label_log_prob: Its log-probability of the corpus's token.
        cross_entropy: From the target's distribution to its own.
        correct: Whether its first choice is the corpus's token.
        selector_loss: A DFlash2 selector's cross-entropy among the slot's candidates, given the
            true token before; else 0. The step adds it to any loss.
        valid: False where there is no label. Such a slot is left out, whatever its weight.
    """

    label_log_prob: PerSlot
    cross_entropy: PerSlot
    correct: Bool[Array, "rows blocks slots"]
    selector_loss: PerSlot
    valid: Bool[Array, "rows blocks slots"]


Loss = Callable[[Scores], tuple[PerSlot, PerSlot]]
"""Returns each slot's loss and its weight in the mean. No gradient flows through a weight."""


@dataclasses.dataclass(frozen=True)
class Decayed:
    """DFlash's loss: slot `k` weighs `exp(-(k - 1) / gamma)`.

    Attributes:
        gamma: If None, the paper's 4, 5 and 7 for blocks of 8, 10 and 16, and in between.
        distil: Learns the target's distribution instead of the corpus's tokens.
    """

    gamma: float | None = None
    distil: bool = False

    def __call__(self, scores: Scores) -> tuple[PerSlot, PerSlot]:
        slots = scores.valid.shape[-1]
        gamma = self.gamma or min((slots + 1) / 2, 5 + (slots - 9) / 3)
        losses = scores.cross_entropy if self.distil else -scores.label_log_prob
        return losses, jnp.broadcast_to(jnp.exp(-jnp.arange(slots) / gamma), losses.shape)


@dataclasses.dataclass(frozen=True)
class DPace:
    """D-PACE: a slot weighs as much of the expected acceptance length as depends on it."""

    distil: bool = False

    def __call__(self, scores: Scores) -> tuple[PerSlot, PerSlot]:
        survival = jnp.cumprod(0.5 * jnp.exp(scores.label_log_prob) + 0.5, axis=-1) * scores.valid
        losses = scores.cross_entropy if self.distil else -scores.label_log_prob
        return losses, lax.cumsum(survival, axis=survival.ndim - 1, reverse=True)


class Head(NamedTuple):
    """A model's final states in each slot, and how they become logits. The weights are frozen."""

    hidden: Float[Array, "rows blocks slots hidden"]
    weights: Linear
    finish: Callable[[Array], Array]

    def logits(self, weights: Linear) -> Float[Array, "rows blocks slots block"]:
        return self.finish(weights.in_float32(self.hidden))

    def logits_of(self, ids: Int[Array, "rows blocks slots k"]) -> Array:
        """Of a few tokens in each slot."""
        rows = self.weights.take(ids.ravel()).matrix(self.hidden.dtype).reshape(*ids.shape, -1)
        return self.finish((rows * self.hidden[..., None, :].astype(jnp.float32)).sum(-1))


class _Sums(NamedTuple):
    """Over some of the vocabulary. `expected_logit` is the drafter's, by the target's softmax."""

    log_total: PerSlot
    expected_logit: PerSlot
    target_log_total: PerSlot
    best: Float[Array, "rows blocks slots candidates"]
    best_ids: Int[Array, "rows blocks slots candidates"]


def _sums(
    drafter: Head, target: Head, first: Array | int, offsets: Array, candidates: int
) -> _Sums:
    """Over the tokens from `first` on, whose logits count with `offsets` added."""

    def logits_in(head: Head) -> Array:
        return head.logits(head.weights.span(first, len(offsets)))

    logits, taught = logits_in(drafter), logits_in(target) + offsets
    ranked = lax.stop_gradient(jnp.where(jnp.isfinite(offsets), logits, -jnp.inf))
    best, chosen = top_k(ranked, candidates)
    target_log_total = jax.nn.logsumexp(taught, axis=-1, keepdims=True)
    return _Sums(
        jax.nn.logsumexp(logits + offsets, axis=-1),
        (jnp.exp(taught - target_log_total) * logits).sum(-1),
        target_log_total[..., 0],
        best,
        first + chosen,
    )


def _sums_in_blocks(
    drafter: Head, target: Head, offsets: Array, candidates: int, block: int
) -> _Sums:
    """A slot's sums depend on its own state alone, so their gradients are summed along with them.

    That takes one product fewer than making each block's logits again in the backward pass.
    """
    vocab, hidden = len(offsets), lax.stop_gradient(drafter.hidden)

    def one_block(index: Array | int) -> tuple[_Sums, tuple[Array, Array]]:
        # The last block is moved back to fit; the rows that it repeats are left out.
        first = jnp.minimum(index * block, vocab - block)
        fresh = first + jnp.arange(block) >= index * block
        own = jnp.where(fresh, lax.dynamic_slice_in_dim(offsets, first, block), -jnp.inf)

        def sums_at(hidden: Array) -> _Sums:
            return _sums(drafter._replace(hidden=hidden), target, first, own, candidates)

        slopes = [jax.grad(lambda x, i=i: sums_at(x)[i].sum())(hidden) for i in (0, 1)]
        return sums_at(hidden), (slopes[0].astype(jnp.float32), slopes[1].astype(jnp.float32))

    def add_block(index: Array, so_far: Any) -> Any:
        (old, old_slopes), (new, new_slopes) = so_far, one_block(index)
        share = jax.nn.sigmoid(new.log_total - old.log_total)
        target_share = jax.nn.sigmoid(new.target_log_total - old.target_log_total)
        best, chosen = lax.top_k(jnp.concatenate([old.best, new.best], axis=-1), candidates)
        sums = _Sums(
            jnp.logaddexp(old.log_total, new.log_total),
            old.expected_logit + target_share * (new.expected_logit - old.expected_logit),
            jnp.logaddexp(old.target_log_total, new.target_log_total),
            best,
            jnp.take_along_axis(jnp.concatenate([old.best_ids, new.best_ids], -1), chosen, -1),
        )
        pairs = zip(old_slopes, new_slopes, (share, target_share), strict=True)
        return sums, tuple(a + weight[..., None] * (b - a) for a, b, weight in pairs)

    sums, slopes = lax.fori_loop(1, -(-vocab // block), add_block, one_block(0))
    # Zero, with the gradient that the slopes describe.
    changes = [((drafter.hidden - hidden) * slope).sum(-1) for slope in slopes]
    return sums._replace(
        log_total=sums.log_total + changes[0], expected_logit=sums.expected_logit + changes[1]
    )


def score_slots(
    drafter: Head,
    target: Head,
    labels: Int[Array, "rows blocks slots"],
    valid: Bool[Array, "rows blocks slots"],
    log_count: Float[Array, " vocab"] | None = None,
    candidates: int = 1,
    block: int = VOCABULARY_BLOCK,
) -> tuple[Scores, Array, Array]:
    """Takes `block` rows of the heads at a time.

    `log_count` says how many tokens each row stands for, if the heads are a sample.
    Also returns the drafter's `candidates` best logits in each slot, and their indices.
    """
    vocab = drafter.weights.outputs
    offsets = jnp.zeros(vocab) if log_count is None else log_count
    if vocab <= block:
        sums = _sums(drafter, target, 0, offsets, min(candidates, vocab))
    else:
        sums = _sums_in_blocks(drafter, target, offsets, min(candidates, block), block)
    label_logit = drafter.logits_of(jnp.maximum(labels, 0)[..., None])[..., 0]
    scores = Scores(
        label_log_prob=jnp.where(valid, label_logit - sums.log_total, 0),
        cross_entropy=jnp.where(valid, sums.log_total - sums.expected_logit, 0),
        correct=valid & (sums.best_ids[..., 0] == labels),
        selector_loss=jnp.zeros(valid.shape),
        valid=valid,
    )
    return scores, sums.best, sums.best_ids
