"""Acceptance length on held-out answers.

The output never depends on the draft. So an answer of the target's, with its features, tells
what decoding would accept at every root, and the target need not run again.
"""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from ddtree_jax.decode.round import read_out
from ddtree_jax.models.drafter import Drafter
from ddtree_jax.models.mesh import constrain
from ddtree_jax.models.target import Target
from ddtree_jax.training.batches import Batch
from ddtree_jax.training.step import at_slots, draft_blocks, label_slots, with_features
from ddtree_jax.tree import Shape, accepted_path


def round_lengths(
    target: Target, drafter: Drafter, batch: Batch, shapes: Mapping[str, Shape]
) -> dict[str, Int[Array, "rows blocks"]]:
    """For each shape, how many tokens a round that starts at each anchor commits."""
    hidden = draft_blocks(target, drafter, with_features(target, drafter, batch))
    slots, valid = label_slots(batch, drafter.config.block_size)
    roots = at_slots(batch.tokens, jnp.asarray(batch.anchors))

    def one_anchor(root: Array, hidden: Array, answer: Array) -> dict[str, Array]:
        drafts = read_out(target, drafter, root[None], jnp.zeros_like(root)[None], hidden[None])
        draft = jax.tree.map(lambda x: x[0], drafts)
        trees = {name: shape(draft) for name, shape in shapes.items()}
        # Off the accepted path these are not the target's choices, but there they do not matter.
        return {name: accepted_path(tree, answer[tree.depth])[1] for name, tree in trees.items()}

    columns = (roots, hidden, at_slots(batch.tokens, slots))
    flat = jax.tree.map(lambda x: x.reshape(roots.size, *x.shape[2:]), columns)
    lengths = lax.map(lambda x: one_anchor(*x), flat, batch_size=32)
    return {
        name: constrain(jnp.minimum(x.reshape(roots.shape), valid.sum(-1)), target.mesh)
        for name, x in lengths.items()
    }


_round_lengths = jax.jit(round_lengths)


def acceptance_lengths(
    target: Target, drafter: Drafter, batches: Iterable[Batch], shapes: Mapping[str, Shape]
) -> dict[str, float]:
    """Tokens over rounds, for batches that have every possible anchor."""
    rounds: dict[str, list[int]] = {name: [] for name in shapes}
    for batch in batches:
        for name, lengths in _round_lengths(target, drafter, batch, shapes).items():
            for anchors, row in zip(np.asarray(batch.anchors), np.asarray(lengths), strict=True):
                # Each round starts where the last one ended.
                root = 0
                for anchor, length in zip(anchors, row, strict=True):
                    if anchor >= root:
                        rounds[name].append(int(length))
                        root = anchor + length
    return {name: float(np.mean(lengths)) for name, lengths in rounds.items()}
