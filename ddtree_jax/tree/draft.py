"""What one pass of the drafter says about one row."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from ddtree_jax.tree.growth import Children, Frontier
from ddtree_jax.tree.noise import Noise

CONTEXT_TOKENS = 2048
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


class Scoring(NamedTuple):
    """A rule that ranks the whole vocabulary in each slot.

    Attributes:
        temperature: Divides the drafter's logits.
        noisy: Whether the noise that the target is about to sample with is added to them.
    """

    temperature: float = 1.0
    noisy: bool = False


OWN = Scoring()


class Candidates(NamedTuple):
    """Each slot's likeliest tokens, best first."""

    tokens: Int[Array, "slots width"]
    log_probs: Float[Array, "slots width"]


def recent(tokens: Int[Array, " capacity"], last: Int[Array, ""]) -> Int[Array, " window"]:
    """A draft's `context`, for a root at the index `last`."""
    index = last + jnp.arange(1 - min(len(tokens), CONTEXT_TOKENS), 1)
    return jnp.where(index >= 0, tokens[jnp.maximum(index, 0)], -1)


class Draft(struct.PyTreeNode):
    """Slot `s` is the drafter's guess at the token `s + 1` places after the root.

    What a shape does not read is never computed.

    Attributes:
        root: The newest committed token.
        position: How many tokens the answer has so far, the root included.
        logits: Over the drafter's vocabulary.
        vocabulary: The target's id for each logit, if the drafter has a reduced vocabulary.
        selector: Only for DFlash2 drafters.
        context: The last 2,048 tokens or fewer of the prompt and the answer. It ends with the
            root, and is padded in front with -1.
        noise: None if no row of the batch samples.
        future: The tokens that will follow the root. Only replay knows them, and tells `Oracle`.
        known: What replay has kept of earlier calls of `top`.
    """

    root: Int[Array, ""]
    position: Int[Array, ""]
    logits: Float[Array, "slots vocab"]
    vocabulary: Int[Array, " vocab"] | None = None
    selector: Selector | None = None
    context: Int[Array, " window"] | None = None
    noise: Noise | None = None
    future: Int[Array, " slots"] | None = None
    known: Mapping[Scoring, Candidates] | None = None

    @property
    def slots(self) -> int:
        return self.logits.shape[-2]

    def noise_of(self, tokens: Int[Array, "slots n"], first_slot: int | Array = 0) -> Array:
        """What the target will add to its logits of `tokens`, whose rows are successive slots."""
        if self.noise is None:
            return jnp.zeros(tokens.shape, jnp.float32)
        return self.noise.at(self.position + first_slot + jnp.arange(len(tokens)), tokens)

    def top(self, width: int, scoring: Scoring = OWN) -> Candidates:
        """Each slot's `width` likeliest tokens and their log-probabilities."""
        vocab = self.logits.shape[-1]
        width, known = min(width, vocab), (self.known or {}).get(scoring)
        if known is not None and width <= known.tokens.shape[-1]:
            return Candidates(known.tokens[:, :width], known.log_probs[:, :width])
        ids = jnp.arange(vocab) if self.vocabulary is None else self.vocabulary
        logits = self.logits / scoring.temperature
        if scoring.noisy:
            logits += self.noise_of(jnp.broadcast_to(ids, logits.shape))
        best, index = top_k(logits, width)
        log_probs = best - jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        return Candidates(index if self.vocabulary is None else ids[index], log_probs)

    def selected(
        self, slot: int | Array, before: Int[Array, " paths"], scoring: Scoring = OWN
    ) -> Float[Array, "paths candidates"]:
        """The log-probabilities of the selector's candidates for a slot, after each of `before`."""
        assert self.selector is not None
        earlier, tokens = self.selector.tokens[jnp.maximum(slot - 1, 0)], self.selector.tokens[slot]
        scores = self.selector.scores[slot, jnp.argmax(before[:, None] == earlier, axis=1)]
        noise = self.noise_of(tokens[None], slot) if scoring.noisy else 0
        return jax.nn.log_softmax(scores / scoring.temperature + noise)

    def children(self, width: int, scoring: Scoring = OWN) -> Children:
        """The drafter's guesses as a rule for `grow`, with at most `width` children for a node."""
        selector = self.selector
        if selector is None:
            tokens, log_probs = self.top(width, scoring)
            return lambda depth, _: (tokens[depth], log_probs[depth])

        def by_selector(depth: int, frontier: Frontier) -> tuple[Array, Array]:
            log_probs = self.selected(depth, frontier.tokens[:, -1], scoring)
            log_probs, best = lax.top_k(log_probs, min(width, log_probs.shape[-1]))
            return selector.tokens[depth, best], log_probs

        return by_selector
