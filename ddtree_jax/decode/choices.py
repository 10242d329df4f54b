"""From the target's final states to its choice of a token after each node."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from ddtree_jax.decode.logprobs import Scored, score
from ddtree_jax.decode.rules import Node
from ddtree_jax.decode.sampling import Stages, choose
from ddtree_jax.decode.state import State
from ddtree_jax.ops.attention.mask import unpack_bits
from ddtree_jax.ops.flat import Flat
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import Tree

Allowed = UInt32[Array, "rows nodes words"]
"""The tokens that may follow each node: token `t` is bit `t % 32` of word `t // 32`."""


class Choices(NamedTuple):
    """The token after each node, or -1; and its log-probability, if some row wants those."""

    token: Int[Array, " *nodes"]
    scored: Scored | None


def choices_after(
    target: Target,
    state: State,
    tree: Tree,
    hidden: Float[Array, "groups tokens hidden"],
    flat: Flat | None,
    allowed: Allowed | None,
) -> Choices:
    """The choices by rows and nodes, from the nodes' states in the layout `flat`.

    With flat tokens, only the choices after the accepted nodes are sure to be made.
    """
    sequences, (rows, width) = state.sequences, tree.token.shape
    layout = flat or Flat.of(jnp.full(rows, width), width, rows, width)
    stages, is_argmax = state.sampling.stages, state.sampling.is_argmax
    row, node = (x.ravel() for x in layout.rows_and_nodes)

    def choose_at(logits: Array, row: Array, node: Array) -> Choices:
        if allowed is not None:
            logits = jnp.where(unpack_bits(allowed[row, node], logits.shape[-1]), logits, -jnp.inf)
        texts = (sequences.tokens, sequences.prompt_length, sequences.length)

        def chosen(stages: Stages) -> Array:
            each = (state.sampling.replace(stages=stages), tree, *texts)
            sampling, trees, *about = jax.tree.map(lambda x: x[row], each)
            return choose(logits, Node(sampling, trees, node, *about), target.backend.top_k)

        def scores(_: Scored) -> Scored:
            return score(logits, token, target.backend.top_k)

        if stages.switched and not state.sampling.rule:
            # With one test here, a greedy token skips every stage's own test.
            branches = (functools.partial(chosen, each) for each in (Stages(), stages))
            token = lax.cond(is_argmax[row].all(), *branches)
        else:
            token = chosen(stages)
        unscored = Scored.zeros(len(row), vocab=logits.shape[-1])
        scored = stages.when("logprobs", state.sampling.logprobs[row], scores, unscored)
        return Choices(token, scored if stages.logprobs else None)

    operands = (target.logits(hidden, flat).reshape(len(row), -1), row, node)
    if flat and target.backend.skips_padding:
        made = _along_paths(choose_at, operands, flat, tree)
    else:
        made = choose_at(*operands)
    by_row: Choices = jax.tree.map(
        lambda x: layout.spread(x.reshape(*layout.source.shape, *x.shape[1:])), made
    )
    return by_row


def _along_paths(
    choose_at: Callable[..., Choices], operands: tuple[Array, ...], flat: Flat, tree: Tree
) -> Choices:
    """Chooses for one token at a time, and only after nodes that the earlier choices accept.

    On a CPU, sampling a token costs about as much as verifying it, and most nodes are rejected.
    """
    _, row, node = operands
    places, is_live = jnp.arange(len(row)), flat.is_live.ravel() & tree.valid[row, node]
    parent, token = places - node + jnp.maximum(tree.parent[row, node], 0), tree.token[row, node]

    def first_accepted(start: Array | int, made: Choices) -> Array:
        is_accepted = is_live & ((node == 0) | (made.token[parent] == token))
        return jnp.where(is_accepted & (places >= start), places, len(places)).min()

    def one_more(carry: tuple[Array, Choices]) -> tuple[Array, Any]:
        place, made = carry
        new = choose_at(*(lax.dynamic_slice_in_dim(x, place, 1) for x in operands))
        made = jax.tree.map(lambda x, y: lax.dynamic_update_slice_in_dim(x, y, place, 0), made, new)
        return first_accepted(place + 1, made), made

    none = jax.tree.map(lambda x: jnp.full_like(x, -1), jax.eval_shape(choose_at, *operands))
    first = (first_accepted(0, none), none)
    return lax.while_loop(lambda carry: carry[0] < len(places), one_more, first)[1]
