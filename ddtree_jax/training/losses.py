"""Losses: small functions of each slot's scores, which are found without the full logits."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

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
    """A model's final states in each slot, and how they become logits."""

    hidden: Float[Array, "rows blocks slots hidden"]
    weights: Linear
    finish: Callable[[Array], Array]

    def logits(self, ids: Int[Array, " block"]) -> Float[Array, "rows blocks slots block"]:
        return self.finish(self.weights.take(ids).in_float32(self.hidden))


def score_slots(
    drafter: Head,
    target: Head,
    labels: Int[Array, "rows blocks slots"],
    valid: Bool[Array, "rows blocks slots"],
    log_count: Float[Array, " vocab"] | None = None,
    candidates: int = 0,
    block: int = VOCABULARY_BLOCK,
) -> tuple[Scores, Array, Array]:
    """Takes `block` rows of the heads at a time, and makes their logits again for the gradient.

    `log_count` says how many tokens each row stands for, if the heads are a sample.
    Also returns the drafter's `candidates` best logits in each slot, and their indices.
    """
    vocab = drafter.weights.outputs
    block = min(block, vocab)

    def one_block(index: Array | int) -> tuple[Array, ...]:
        # The last block is moved back to fit; the rows that it repeats are left out.
        ids = jnp.minimum(index * block, vocab - block) + jnp.arange(block)
        fresh, logits = ids >= index * block, drafter.logits(ids)
        stands_for = 0 if log_count is None else log_count[ids]
        teacher = jnp.where(fresh, target.logits(ids) + stands_for, -jnp.inf)
        best, chosen = top_k(jnp.where(fresh, logits, -jnp.inf), min(candidates, block))
        return (
            jax.nn.logsumexp(logits + stands_for, axis=-1, where=fresh),
            jnp.where(fresh & (ids == labels[..., None]), logits, 0).sum(-1),
            lax.stop_gradient(logits).max(-1),
            jax.nn.logsumexp(teacher, axis=-1),
            (jax.nn.softmax(teacher) * logits).sum(-1),
            best,
            ids[chosen],
        )

    if block == vocab:
        parts = tuple(x[None] for x in one_block(0))
    else:
        parts = lax.map(jax.checkpoint(one_block), jnp.arange(-(-vocab // block)))
    log_totals, label_logits, peaks, teacher_log_totals, expected_logits, *shortlists = parts
    log_total, label_logit = jax.nn.logsumexp(log_totals, axis=0), label_logits.sum(0)
    expected_logit = (jax.nn.softmax(teacher_log_totals, axis=0) * expected_logits).sum(0)
    scores = Scores(
        label_log_prob=jnp.where(valid, label_logit - log_total, 0),
        cross_entropy=jnp.where(valid, log_total - expected_logit, 0),
        correct=valid & (label_logit >= peaks.max(0)),
        selector_loss=jnp.zeros(valid.shape),
        valid=valid,
    )
    logits, ids = (jnp.concatenate(list(x), axis=-1) for x in shortlists)
    best, chosen = lax.top_k(logits, min(candidates, vocab))
    return scores, best, jnp.take_along_axis(ids, chosen, axis=-1)
