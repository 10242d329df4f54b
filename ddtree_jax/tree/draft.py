"""A draft: the output of one forward pass of the drafter, for one row."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from ddtree_jax.tree.growth import BySlot, Children
from ddtree_jax.tree.noise import Noise
from ddtree_jax.tree.top_k import top_k, with_log_total

CONTEXT_TOKENS = 2048


class PathScorer(struct.PyTreeNode):
    """Scores for a node's children that depend on the path to the node.

    The leading axis of each of its arrays is the slots.

    Attributes:
        has_noise: Whether its scores already include the sampling noise.
        whole_vocabulary: Whether it scores the whole vocabulary after each path, which costs as
            much as the head's matmul.
    """

    has_noise: ClassVar[bool] = False
    whole_vocabulary: ClassVar[bool] = False

    def __call__(
        self, draft: "Draft", slot: int | Array, paths: Int[Array, "paths width"]
    ) -> tuple[Int[Array, "*paths candidates"], Float[Array, "paths candidates"]]:
        """The candidate tokens, for each path or shared by all paths, and their logits.

        Each path ends with the root and `slot` more tokens; any entries before those are ignored.
        The token -1 stands for all the tokens that are not candidates.
        """
        raise NotImplementedError

    def on_the_host(self, path: tuple[int, ...]) -> dict[int, float]:
        """The next token's probabilities after the drafts in `path`, computed with NumPy.

        A grammar's search uses it for paths that the shape's own tree lacks. The result is empty if
        the scorer cannot give it cheaply.
        """
        return {}


class Selector(PathScorer):
    """A table of scores for a few candidates in each slot, given the token before.

    Attributes:
        scores: Entry `[s, p, c]` is for candidate `c` of slot `s` after candidate `p` of the
            slot before. In the first slot every `p` is the root.
    """

    tokens: Int[Array, "slots candidates"]
    scores: Float[Array, "slots candidates candidates"]

    def __call__(self, draft: "Draft", slot: int | Array, paths: Array) -> tuple[Array, Array]:
        before = jnp.argmax(paths[:, -1:] == self.tokens[jnp.maximum(slot - 1, 0)], axis=1)
        return self.tokens[slot], self.scores[slot, before]

    def on_the_host(self, path: tuple[int, ...]) -> dict[int, float]:
        slot, tokens = len(path), np.asarray(self.tokens)
        before = np.flatnonzero(tokens[slot - 1] == path[-1]) if path else [0]
        if len(before) == 0:
            return {}
        scores = np.asarray(self.scores)[slot, before[0]]
        probs = np.exp(scores - scores.max())
        return dict(zip(tokens[slot].tolist(), (probs / probs.sum()).tolist(), strict=True))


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
    """The latest tokens up to the root at index `last`, as `Draft.context` holds them."""
    index = last + jnp.arange(1 - min(len(tokens), CONTEXT_TOKENS), 1)
    return jnp.where(index >= 0, tokens[jnp.maximum(index, 0)], -1)


class Draft(struct.PyTreeNode):
    """The drafter's predictions for one row, from which a shape grows a tree.

    Slot `s` predicts the token `s + 1` places after the root. Fields that a shape does not read are
    never computed.

    Attributes:
        root: The newest committed token.
        position: How many tokens the completion has so far, the root included.
        logits: The logits over the drafter's vocabulary. Their last axis is empty if the drafter
            has only a `selector`.
        vocabulary: The target's id for each logit, if the drafter has a reduced vocabulary.
        selector: The path scorer, if a child's score depends on its path.
        context: The last 2,048 tokens or fewer of the prompt and the completion. It ends with the
            root, and is padded in front with -1.
        noise: The row's sampling noise; None if no row of the batch samples.
        future: The tokens that will follow the root. Only replay knows them, and tells `Oracle`.
        known: Results of `top` that replay has computed in advance.
        weights: The selector's arrays that are the same for every row, and so have no axis of rows.
        rank: The back end's top-k, which also returns the log of the softmax's denominator.
        floor: If the engine sizes each tree, the log-probability below which it would verify no
            node but the first. A shape can save time by growing no others.
    """

    root: Int[Array, ""]
    position: Int[Array, ""]
    logits: Float[Array, "slots vocab"]
    vocabulary: Int[Array, " vocab"] | None = None
    selector: PathScorer | None = None
    context: Int[Array, " window"] | None = None
    noise: Noise | None = None
    future: Int[Array, " tokens"] | None = None
    known: Mapping[Scoring, Candidates] | None = None
    weights: Any = None
    rank: Callable[[Array, int], tuple[Array, Array, Array]] = struct.field(
        pytree_node=False, default=with_log_total
    )
    floor: Float[Array, ""] | None = None

    @classmethod
    def blank(
        cls, context: Int[Array, "rows window"], position: Array, slots: int, noise: Noise | None
    ) -> "Draft":
        """Each row's draft with no logits yet, for the drafter to fill in."""
        logits = jnp.zeros((len(context), slots, 0))
        return cls(context[:, -1], position, logits, context=context, noise=noise)

    @property
    def slots(self) -> int:
        return self.logits.shape[-2]

    def noise_of(self, tokens: Int[Array, "slots n"], first_slot: int | Array = 0) -> Array:
        """The noise that the target will add to its logits of `tokens`, a row for each slot."""
        if self.noise is None:
            return jnp.zeros(tokens.shape, jnp.float32)
        return self.noise.at(self.position + first_slot + jnp.arange(len(tokens)), tokens)

    def top(self, width: int, scoring: Scoring = OWN) -> Candidates:
        """Each slot's `width` likeliest tokens and their log-probabilities.

        If the draft has no logits, they are the selector's, along the path of its own first
        choices.
        """
        vocab = self.logits.shape[-1]
        if vocab == 0:
            return self._along_the_best_path(width, scoring)
        width, known = min(width, vocab), (self.known or {}).get(scoring)
        if known is not None and width <= known.tokens.shape[-1]:
            return Candidates(known.tokens[:, :width], known.log_probs[:, :width])
        best, index, log_total = self.rank(scored_logits(self, scoring), width)
        log_probs = best - log_total[..., None]
        return Candidates(index if self.vocabulary is None else self.vocabulary[index], log_probs)

    def _along_the_best_path(self, width: int, scoring: Scoring) -> Candidates:
        path, found = self.root[None, None], []
        for slot in range(self.slots):
            found.append(self.best_after(slot, path, width, scoring))
            path = jnp.hstack([path, found[-1].tokens[:, :1]])
        return Candidates(*map(jnp.concatenate, zip(*found, strict=True)))

    def _offered(self, slot: int | Array, paths: Array, scoring: Scoring) -> tuple[Array, Array]:
        assert self.selector is not None
        tokens, logits = self.selector(self, slot, paths)
        logits /= scoring.temperature
        if scoring.noisy and not self.selector.has_noise:
            logits += self.noise_of(tokens.reshape(1, -1), slot).reshape(tokens.shape)
        return tokens, logits

    def after(
        self, slot: int | Array, paths: Int[Array, "paths width"], scoring: Scoring = OWN
    ) -> Candidates:
        """The selector's candidates for a slot, in any order, with a score after each path."""
        tokens, logits = self._offered(slot, paths, scoring)
        possible = (tokens >= 0) & (logits > -jnp.inf)
        return Candidates(tokens, jnp.where(possible, jax.nn.log_softmax(logits), -jnp.inf))

    @property
    def scores_every_token(self) -> bool:
        return self.selector is not None and self.selector.whole_vocabulary

    def best_after(
        self, slot: int | Array, paths: Int[Array, "paths n"], width: int, scoring: Scoring = OWN
    ) -> Candidates:
        """The top `width` of the candidates that `after` gives, best first."""
        if not self.scores_every_token:
            return best_of(self.after(slot, paths, scoring), width)
        tokens, logits = self._offered(slot, paths, scoring)
        best, index, log_total = self.rank(logits, min(width, len(tokens)))
        return Candidates(tokens[index], best - log_total[:, None])

    def selected(
        self, slot: int | Array, before: Int[Array, " paths"], scoring: Scoring = OWN
    ) -> Float[Array, "paths candidates"]:
        """The log-probabilities of `after`, for a selector that reads only the last token."""
        return self.after(slot, before[:, None], scoring).log_probs

    def children(self, width: int, scoring: Scoring = OWN) -> Children:
        """The drafter's guesses as a rule for `grow`, with at most `width` children for a node."""
        if self.selector is None:
            return BySlot(*self.top(width, scoring))
        return lambda depth, frontier: self.best_after(depth, frontier.tokens, width, scoring)


def scored_logits(draft: Draft, scoring: Scoring) -> Float[Array, "slots vocab"]:
    """The draft's logits at the rule's temperature, plus the sampling noise if it asks for that."""
    logits = draft.logits / scoring.temperature
    if not scoring.noisy:
        return logits
    ids = jnp.arange(logits.shape[-1]) if draft.vocabulary is None else draft.vocabulary
    return logits + draft.noise_of(jnp.broadcast_to(ids, logits.shape))


def best_of(candidates: Candidates, width: int) -> Candidates:
    """The top `width` of the candidates after each path, best first."""
    tokens, log_probs = candidates
    log_probs, best = top_k(log_probs, min(width, log_probs.shape[-1]))
    chosen = tokens[best] if tokens.ndim == 1 else jnp.take_along_axis(tokens, best, axis=-1)
    return Candidates(chosen, log_probs)


def each_row(function: Callable[..., Any], drafts: Draft, *others: Any) -> Any:
    """Maps `function` over the rows as `vmap` does, except that all rows share `weights`."""

    def one_row(draft: Draft, *rest: Any) -> Any:
        return function(draft.replace(weights=drafts.weights), *rest)

    return jax.vmap(one_row)(drafts.replace(weights=None), *others)
