"""What is known about each possible child of a path, as the inputs of a log-linear model."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ddtree_jax.tree.draft import Candidates, Draft, Scoring, best_of
from ddtree_jax.tree.ngrams import ORDER, Counts, match_lengths

CANDIDATES = 32
SITUATIONS = ("first", "expected", "forked")
FEATURES = (
    *("log_prob", "prob", "noise", "rest", "rest_log_prob", "copied", "copied_noise"),
    *(f"corpus_{n}" for n in range(1, ORDER + 1)),
    *(f"seen_{n}" for n in range(ORDER + 1)),
    *(f"share_{n}" for n in range(ORDER + 1)),
)

_FLOOR = -30.0
_MOST_GUESSES = 256  # A selector that offers more is cut to `CANDIDATES` after each path.

Features = dict[str, Float[Array, "paths options"]]


class Evidence(NamedTuple):
    """About the options after each path.

    They are the drafter's candidates, then a token that is copied from the context, and last the
    rest of the vocabulary, whose token is -1.

    Attributes:
        features: By their names in `FEATURES`. One that is missing is 0.
        situation: How much each of `SITUATIONS` applies: the path is only the root; the drafter
            expected it; or it did not, and then its guess for this slot says less.
    """

    tokens: Int[Array, "paths options"]
    possible: Bool[Array, "paths options"]
    features: Features
    situation: Float[Array, "paths situations"]


class Witness:
    """Gathers the evidence about the paths of one draft."""

    def __init__(self, draft: Draft, scoring: Scoring, ngram: bool, counts: Counts | None) -> None:
        self._draft, self._scoring, self._counts = draft, scoring, counts
        self._context = draft.context if ngram else None
        self._top = draft.top(CANDIDATES, scoring)
        self._noisy = scoring.noisy and draft.noise is not None
        self._top_noise = draft.noise_of(self._top.tokens)

    def _guesses(self, paths: Int[Array, "paths width"], slot: Int[Array, ""]) -> Candidates:
        if self._draft.selector is None:
            return Candidates(self._top.tokens[slot], self._top.log_probs[slot])
        if self._draft.scores_every_token:
            return self._draft.best_after(slot, paths, CANDIDATES, self._scoring)
        offered = self._draft.after(slot, paths, self._scoring)
        return (
            offered if offered.tokens.shape[-1] <= _MOST_GUESSES else best_of(offered, CANDIDATES)
        )

    def _noise(self, tokens: Array, slot: Int[Array, ""]) -> Array:
        return self._draft.noise_of(tokens.reshape(1, -1), slot).reshape(tokens.shape)

    def __call__(self, paths: Int[Array, "paths width"], slot: Int[Array, ""]) -> Evidence:
        """Each path ends with the root and `slot` more tokens; what precedes those is ignored."""
        context = self._context
        guesses, log_probs = self._guesses(paths, slot)

        def options(guessed: Array | float, copied: Array | float, rest: Array | float) -> Array:
            return _side_by_side((len(paths), guesses.shape[-1]), guessed, copied, rest)

        copied = jnp.full((len(paths), 1), -1)
        if context is not None:
            back = jnp.arange(ORDER)[::-1]
            drafted = paths[:, jnp.maximum(paths.shape[1] - 1 - back, 0)]
            history = jnp.where(back <= slot, drafted, context[-1 - jnp.maximum(back - slot, 0)])
            matched = match_lengths(context, history)
            copied = _best_copy(context, matched, guesses)
        tokens = options(guesses, copied, -1)

        probs, floored = jnp.exp(log_probs), jnp.maximum(log_probs, _FLOOR)
        rest = jnp.log(jnp.maximum(1 - probs.sum(-1, keepdims=True), 1e-3))
        features = {
            "log_prob": options(floored, floored.min(-1, keepdims=True), 0.0),
            "prob": options(probs, 0.0, 0.0),
            "rest": options(0.0, 0.0, 1.0),
            "rest_log_prob": options(0.0, 0.0, rest),
            "copied": options(0.0, 1.0, 0.0),
        }
        if self._noisy:
            is_top = self._draft.selector is None
            noise = self._top_noise[slot] if is_top else self._noise(guesses, slot)
            features["noise"] = options(noise, 0.0, 0.0)
        if self._noisy and context is not None:
            features["copied_noise"] = options(0.0, self._noise(copied, slot), 0.0)
        if context is not None:
            features |= _from_context(context, matched, guesses, copied)
        if context is not None and self._counts is not None:
            features |= _from_corpus(self._counts, history, tokens[:, :-1])
        possible = options(log_probs > -jnp.inf, copied >= 0, True)
        return Evidence(tokens, possible, features, self._situation(paths, slot))

    def _situation(self, paths: Int[Array, "paths width"], depth: Int[Array, ""]) -> Array:
        (tokens, log_probs), slots = self._top, jnp.arange(len(self._top.tokens))
        taken = paths[:, jnp.minimum(slots - depth, -1)]
        steps = jnp.where(taken[..., None] == tokens, jnp.exp(log_probs), 0).sum(-1)
        expected = jnp.where(slots < depth, steps, 1).prod(-1)
        return jnp.stack([expected * (depth == 0), expected * (depth > 0), 1 - expected], axis=1)


def _side_by_side(shape: tuple[int, ...], first: Array | float, *columns: Array | float) -> Array:
    """`first`, broadcast to `shape`, and then single columns.

    As a choice for each entry: to concatenate would cost a GPU a launch of its own.
    """
    *batch, width = shape
    padding = [(0, 0)] * len(batch) + [(0, len(columns))]
    joined = jnp.pad(jnp.broadcast_to(first, shape), padding)
    for place, column in enumerate(columns, width):
        joined = jnp.where(jnp.arange(width + len(columns)) == place, column, joined)
    return joined


def _best_copy(
    context: Int[Array, " window"], matched: Int[Array, "paths window"], guesses: Array
) -> Int[Array, "paths 1"]:
    """What followed the longest and latest match, among the tokens that were not guessed."""
    is_new = (context[:, None] != guesses[..., None, :]).all(-1)
    rank = jnp.where(is_new & (matched > 0), matched * len(context) + jnp.arange(len(context)), -1)
    best = rank.max(-1, keepdims=True)
    return jnp.where(best >= 0, context[best % len(context)], -1)


def _from_context(
    context: Int[Array, " window"],
    matched: Int[Array, "paths window"],
    guesses: Int[Array, "*paths candidates"],
    copied: Int[Array, "paths 1"],
) -> Features:
    """How often each option has followed the path's last 0, 1, 2 ... tokens in the context."""
    places = (matched[:, None] >= jnp.arange(ORDER + 1)[:, None]).astype(jnp.float32)
    # Sums of zeros and ones are exact, whatever the padding and the precision.
    guessed = places @ (context[:, None] == guesses[..., None, :]).astype(jnp.float32)
    as_copied = (places * (context == copied)[:, None]).sum(-1, keepdims=True)
    total = places.sum(-1, keepdims=True)
    others = total - guessed.sum(-1, keepdims=True) - as_copied
    counts = _side_by_side(guessed.shape, guessed, as_copied, others)
    seen, share = jnp.minimum(counts, 1), counts / (total + 0.5)
    return {
        f"{name}_{n}": values[:, n]
        for name, values in (("seen", seen), ("share", share))
        for n in range(ORDER + 1)
    }


def _from_corpus(counts: Counts, history: Array, tokens: Int[Array, "paths n"]) -> Features:
    """How much each further token of history changes an option's log-probability."""
    probs = counts.probabilities(history, tokens)
    rest = jnp.maximum(1 - probs.sum(-1, keepdims=True), 0.02)
    logs = jnp.log(_side_by_side(probs.shape, probs, rest))
    gains = jnp.diff(logs, axis=1, prepend=0.0)
    return {f"corpus_{n + 1}": gains[:, n] for n in range(ORDER)}
