"""Which nodes of a tree the target agrees with."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from ddtree_jax.tree.record import Tree


def accepted_path(
    tree: Tree, choice: Int[Array, " nodes"]
) -> tuple[Int[Array, " path"], Int[Array, ""]]:
    """Follows the target's choice of a next token at every node, without a loop.

    Returns:
        The accepted nodes from the root down, padded with 0 to `max_depth + 1`, and their
        count, which includes the root. The round's new tokens are `choice` at those nodes.
    """
    ancestors = tree.ancestors()
    is_root = tree.parent < 0
    matches = is_root | (tree.valid & (tree.token == choice[jnp.maximum(tree.parent, 0)]))
    accepted = ~(ancestors & ~matches).any(axis=1)
    leaf = jnp.argmax(jnp.where(accepted, tree.depth, -1))
    at_depth = tree.depth == jnp.arange(tree.max_depth + 1)[:, None]
    return jnp.argmax(at_depth & ancestors[leaf], axis=1), tree.depth[leaf] + 1
