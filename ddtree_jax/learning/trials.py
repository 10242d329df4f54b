"""Tries a drafter on held-out answers, by replaying rounds from where the engine's own began."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ddtree_jax.decode.round import build
from ddtree_jax.drafters import Anchors, Drafter
from ddtree_jax.evaluation.recorded.chunks import Chunk
from ddtree_jax.evaluation.recorded.fitting import gather_cases, reachable_cases
from ddtree_jax.evaluation.recorded.likelihood import Cases
from ddtree_jax.learning.traffic import ROW_LENGTH, Answer
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import NGram, Shape, accepted_path
from ddtree_jax.tree.fitted import DEEPEST_COPY
from ddtree_jax.tree.noise import Noise

BUDGET = 15

_ROUNDS = 32  # The most that are replayed of one answer.


class _Text(NamedTuple):
    """An answer in arrays of fixed sizes.

    Attributes:
        tokens: Padded with -1 on both sides, so that the first piece begins at `ROW_LENGTH`.
        roots, first: The places in `tokens` of the rounds' roots, and of the answer's first token.
    """

    tokens: Int[Array, " length"]
    features: Float[Array, "row_length layers hidden"]
    roots: Int[Array, " rounds"]
    first: Int[Array, ""]
    noise: Noise | None


def _text_of(answer: Answer, drafter: Drafter, layers: Sequence[int]) -> tuple[_Text, int]:
    """The answer with the drafter's own among the features of `layers`, and its count of roots."""
    (tokens, is_answer), features = answer.pieces[0].document, answer.pieces[0].features
    margins = (ROW_LENGTH - len(answer.earlier), ROW_LENGTH + DEEPEST_COPY - len(tokens))
    own = features[:, [layers.index(layer) for layer in drafter.config.feature_layers]]
    began = answer.pieces[0].roots
    count = min(len(began), _ROUNDS)
    roots = began[np.arange(_ROUNDS) % count * len(began) // count]
    arrays: Any = (
        np.pad(np.append(answer.earlier, tokens), margins, constant_values=-1),
        np.pad(own, [(0, ROW_LENGTH - len(own)), (0, 0), (0, 0)]),
        np.int32(ROW_LENGTH + roots),
        np.int32(ROW_LENGTH + is_answer.argmax()),
        answer.noise,
    )
    return _Text(*arrays), count


@jax.jit
def _chunk(target: Target, drafter: Drafter, text: _Text) -> Chunk:
    # A drafter that reads no features can also read the tokens before the piece.
    start = ROW_LENGTH if drafter.config.feature_layers else 0
    tokens = text.tokens[start : 2 * ROW_LENGTH]
    features = jnp.pad(text.features, [(ROW_LENGTH - start, 0), (0, 0), (0, 0)])
    begins, at = jnp.argmax(tokens >= 0), text.roots[None] - start
    starts = jnp.where(jnp.arange(len(tokens)) < begins, 0, begins)
    target, tokens = target.replace(attention="xla"), jnp.maximum(tokens, 0)
    cache = drafter.cache_of(target, tokens[None], features[None].astype(target.dtype), starts)
    generated = text.roots + 1 - text.first
    anchors = Anchors(tokens[at], at, starts[at], drafter.depth, text.noise, generated[None])
    states = jax.tree.map(lambda x: x[0], drafter.states(target, cache, anchors))
    rows, noise = jax.tree.map(lambda x: x.repeat(_ROUNDS, 0), (text.tokens[None], text.noise))
    future = text.tokens.take(
        text.roots[:, None] + 1 + jnp.arange(drafter.depth + 1), fill_value=-1
    )
    return Chunk(rows, text.roots, generated, states, future, noise)


@jax.jit
def _lengths(target: Target, drafter: Drafter, shape: Shape, chunk: Chunk) -> Int[Array, " rounds"]:
    trees = build(shape, chunk.drafts(target, drafter, shape.size))
    choice = jnp.take_along_axis(chunk.tokens, chunk.root_at[:, None] + 1 + trees.depth, 1)
    lengths = jax.vmap(accepted_path)(trees, choice)[1]
    is_later = jnp.arange(chunk.tokens.shape[1]) > chunk.root_at[:, None]
    return jnp.minimum(lengths, jnp.sum(is_later & (chunk.tokens >= 0), 1))


def committed(
    target: Target, drafter: Drafter, shape: Shape, answer: Answer, layers: Sequence[int]
) -> list[int]:
    """How many tokens a round would commit from each of some of the answer's roots.

    Args:
        drafter, shape: As `prepare_shape` gives them.
        layers: Those whose features the answer has.
    """
    text, count = _text_of(answer, drafter, layers)
    shape = shape.replace(budget=min(BUDGET, shape.full_size(drafter.depth) or BUDGET))
    return list(_lengths(target, drafter, shape, _chunk(target, drafter, text)).tolist()[:count])


def evidence(
    target: Target, drafter: Drafter, shape: NGram, answer: Answer, layers: Sequence[int]
) -> Cases:
    """The cases that the shape's weights are fitted on, at the same roots."""
    text, count = _text_of(answer, drafter, layers)
    [cases] = gather_cases(target, drafter, _chunk(target, drafter, text), [shape])
    return reachable_cases(cases, count)
