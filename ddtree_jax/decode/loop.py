"""The two compiled loops: over the chunks of a prompt, and over rounds."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ddtree_jax.decode.choices import Allowed, Choices, choices_after
from ddtree_jax.decode.logprobs import Scored, score
from ddtree_jax.decode.round import append, block_mask, decode_round, flat_tokens, keep
from ddtree_jax.decode.state import State, Status, place
from ddtree_jax.drafters import Drafter
from ddtree_jax.layers.cache import AcceptedPath
from ddtree_jax.ops.mesh import row_groups
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import Shape, Tree

UNLIMITED = 2**31 - 1


def run(
    target: Target,
    drafter: Drafter | None,
    state: State,
    shape: Shape | None,
    max_rounds: int | Array = UNLIMITED,
    min_running: int | Array = 1,
) -> State:
    """Decodes until `max_rounds` are done, or fewer than `min_running` rows are left.

    Both may be traced. Under `jit`, donate `state`, so that the caches are updated in place.
    """
    return rounds(target, drafter, state, shape, max_rounds, min_running, is_interrupted=None)


def rounds(
    target: Target,
    drafter: Drafter | None,
    state: State,
    shape: Shape | None,
    max_rounds: int | Array,
    min_running: int | Array,
    is_interrupted: Callable[[Array], Array] | None,
) -> State:
    """As `run`, but also ends after any round if `is_interrupted`, as in `Backend`, says so."""

    def go_on(turn: Array, state: State) -> Array:
        has_time = turn < max_rounds
        if is_interrupted:
            has_time &= ~((turn > 0) & is_interrupted(turn))
        return has_time & (state.sequences.running.sum() >= min_running)

    return _repeat(target, lambda state: decode_round(target, drafter, state, shape), go_on, state)


def prefill(
    target: Target,
    drafter: Drafter | None,
    state: State,
    max_chunks: int | Array = UNLIMITED,
    chunk_size: int | None = None,
    allowed: Allowed | None = None,
) -> State:
    """Reads the prompts into the caches, and chooses the first token of each answer.

    It takes `chunk_size` tokens at a time, so one program serves prompts of every length, in
    memory that is linear in it. Call it again if `max_chunks` leave a prompt unfinished.
    `allowed` masks the first tokens, as it does a tree of one node in `verify`.
    """
    size = chunk_size or target.backend.chunk_size
    return prefill_flat(target.for_prefill, drafter, state, max_chunks, size, None, allowed)


def prefill_flat(
    target: Target,
    drafter: Drafter | None,
    state: State,
    max_chunks: int | Array,
    width: int,
    tokens: int | None,
    allowed: Allowed | None,
) -> State:
    """As `prefill`, in forward passes of at most `tokens`, which the first rows get first."""
    return _repeat(
        target,
        lambda state: _prefill_chunk(target, drafter, state, width, tokens, allowed),
        lambda turn, state: (
            (turn < max_chunks) & (state.sequences.status == Status.PREFILLING).any()
        ),
        state,
    )


def _repeat(
    target: Target,
    step: Callable[[State], State],
    go_on: Callable[[Array, State], Array],
    state: State,
) -> State:
    _, state = lax.while_loop(
        lambda carry: go_on(*carry),
        lambda carry: (carry[0] + 1, place(target, step(carry[1]))),
        (jnp.int32(0), state),
    )
    return place(target, state)


def _prefill_chunk(
    target: Target,
    drafter: Drafter | None,
    state: State,
    width: int,
    tokens: int | None,
    allowed: Allowed | None,
) -> State:
    """Prefills up to `width` more tokens of each row, as a chain whose nodes are all accepted."""
    sequences, stages = state.sequences, state.sampling.stages
    start, prefilling = sequences.length, sequences.status == Status.PREFILLING
    count = jnp.where(prefilling, jnp.minimum(sequences.given - start, width), 0)
    if tokens is not None:
        wanted = count.reshape(row_groups(target.mesh, state.rows), -1)
        count = jnp.clip(tokens - (wanted.cumsum(1) - wanted), 0, wanted).ravel()
    flat = flat_tokens(target, count, width, tokens)
    nodes = jnp.broadcast_to(jnp.arange(width), (state.rows, width))
    places = start[:, None] + jnp.arange(width + 1)
    text = jnp.take_along_axis(sequences.tokens, places, axis=1, mode="clip")
    mask = block_mask(start, nodes, nodes[..., None] >= nodes[:, None])
    with jax.named_scope("prefill"):
        forward = target(text[:, :-1], state.cache, mask.replace(flat=flat, is_chain=True))

    # Where the prompt ends, its last token acts as a root, and the choice there starts the answer.
    ended = (prefilling & (start + count == sequences.given)).astype(jnp.int32)
    last = AcceptedPath(jnp.maximum(count - 1, 0)[:, None], count, start, flat)
    tree = jax.vmap(Tree.root_only)(last.gather(text)[:, 0])
    state = state.replace(sequences=sequences.replace(length=start + count - ended))

    def first_token(hidden: Array) -> Choices:
        roots = flat_tokens(target, jnp.ones_like(ended), 1, None)
        return choices_after(target, state, tree, roots.pack(hidden), roots, allowed)

    def prompt_scores(_: Scored) -> Scored:
        logits = target.logits(forward.outputs[-1], flat)
        scored = score(logits, flat.pack(text[:, 1:]), target.backend.top_k)
        return Scored(*map(flat.spread, scored))

    hidden = last.gather_tokens(forward.outputs[-1])
    unused = jax.tree.map(jnp.zeros_like, jax.eval_shape(first_token, hidden))
    first, scored = lax.cond(ended.any(), first_token, lambda _: unused, hidden)
    scores = state.scores.with_tokens(scored, state.sequences.length + 1, ended)
    if stages.prompt_logprobs:
        unscored = Scored.zeros(state.rows, width, vocab=target.config.vocab_size)
        is_wanted = state.sampling.prompt_logprobs
        scored = stages.when("prompt_logprobs", is_wanted, prompt_scores, unscored)
        scores = scores.with_tokens(scored, start + 1, (count - ended) * is_wanted)
    state = state.replace(sequences=append(state.sequences, first, ended), scores=scores)
    return keep(target, drafter, state, forward, AcceptedPath(nodes, count, start).after(hidden))
