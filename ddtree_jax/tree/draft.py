"""What one pass of the drafter says about one row."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from ddtree_jax.tree.growth import Children, Frontier

_GROUP = 64


def top_k(scores: Float[Array, "*batch vocab"], k: int) -> tuple[Array, Array]:
    """As `lax.top_k`, which sorts the whole vocabulary on a CPU once it is mapped over rows.

    The `k` best entries lie in the `k` groups with the greatest maxima, so only those are sorted.
    """
    *batch, vocab = scores.shape
    if k == 0:
        return scores[..., :0], jnp.zeros((*batch, 0), jnp.int32)
    if 2 * k * _GROUP > vocab:
        best, index = lax.top_k(scores, k)
        return best, index
    padding = [(0, 0)] * len(batch) + [(0, -vocab % _GROUP)]
    groups = jnp.pad(scores, padding, constant_values=-jnp.inf).reshape(*batch, -1, _GROUP)
    # In their first order, so that a tie still goes to the lower token.
    chosen = jnp.sort(lax.top_k(groups.max(-1), k)[1])
    members = jnp.take_along_axis(groups, chosen[..., None], axis=-2)
    best, index = lax.top_k(members.reshape(*batch, -1), k)
    return best, jnp.take_along_axis(chosen, index // _GROUP, axis=-1) * _GROUP + index % _GROUP


class Selector(struct.PyTreeNode):
    """DFlash2's scores for a few candidates in each slot, given the token before.

    Attributes:
        scores: Entry `[s, p, c]` is for candidate `c` of slot `s` after candidate `p` of the
            slot before. In the first slot every `p` is the root.
    """

    tokens: Int[Array, "slots candidates"]
    scores: Float[Array, "slots candidates candidates"]


class Draft(struct.PyTreeNode):
    """Slot `s` is the drafter's guess at the token `s + 1` places after the root.

    Attributes:
        root: The newest committed token.
        position: How many tokens the answer has so far, the root included.
        logits: Over the drafter's vocabulary.
        vocabulary: The target's id for each logit, if the drafter has a reduced vocabulary.
        selector: Only for DFlash2 drafters.
    """

    root: Int[Array, ""]
    position: Int[Array, ""]
    logits: Float[Array, "slots vocab"]
    vocabulary: Int[Array, " vocab"] | None = None
    selector: Selector | None = None

    @property
    def slots(self) -> int:
        return self.logits.shape[-2]

    def top(self, width: int) -> tuple[Int[Array, "slots width"], Float[Array, "slots width"]]:
        """Each slot's likeliest tokens, best first, and their log-probabilities."""
        best, index = top_k(self.logits, min(width, self.logits.shape[-1]))
        log_probs = best - jax.nn.logsumexp(self.logits, axis=-1, keepdims=True)
        return index if self.vocabulary is None else self.vocabulary[index], log_probs

    def children(self, width: int) -> Children:
        """The drafter's own scoring rule, with at most `width` children for a node."""
        selector = self.selector
        if selector is None:
            tokens, log_probs = self.top(width)
            return lambda depth, _: (tokens[depth], log_probs[depth])

        def selected(depth: int, frontier: Frontier) -> tuple[Array, Array]:
            before = selector.tokens[max(depth - 1, 0)]
            scores = selector.scores[depth, jnp.argmax(frontier.tokens[:, -1:] == before, axis=1)]
            log_probs, best = lax.top_k(jax.nn.log_softmax(scores), min(width, len(before)))
            return selector.tokens[depth, best], log_probs

        return selected
