"""Grows the tree of the best paths under a scoring rule, a depth at a time and without a heap.

No child outscores its parent. So each of the `budget` best paths is among the `budget` best of
its depth, and keeping that many at every depth loses nothing.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ddtree_jax.tree.device import by_device
from ddtree_jax.tree.paths import Paths, possible_paths
from ddtree_jax.tree.record import Tree
from ddtree_jax.tree.top_k import top_k


class Frontier(NamedTuple):
    """The paths kept at one depth, best first."""

    tokens: Int[Array, "paths depth_plus_1"]  # from the root down
    log_prob: Float[Array, " paths"]


Children = Callable[[Any, Frontier], tuple[Array, Array]]
"""A scoring rule, which gives the children of the paths that end at one depth.

It takes the depth and the paths, and returns tokens and their log-probabilities. Both are
`[paths, width]`; or, if all paths have the same children, both are `[width]` and best first.
"""


@dataclasses.dataclass(frozen=True)
class BySlot:
    """The rule that gives every path of one depth the same children, best first."""

    tokens: Int[Array, "slots width"]
    log_probs: Float[Array, "slots width"]

    def __call__(self, depth: Any, frontier: Frontier) -> tuple[Array, Array]:
        return self.tokens[depth], self.log_probs[depth]


def _pairs(paths: int, width: int, keep: int, shared: bool) -> tuple[np.ndarray, ...]:
    """Indices of the (path, child) pairs that can be among the best `keep`."""
    rank = np.outer(np.arange(1, paths + 1), np.arange(1, width + 1))
    # With shared children, `i * j` pairs are at least as good as the i-th path's j-th child.
    return np.nonzero(rank <= keep if shared else rank)


def _cleaned(log_probs: Array) -> Array:
    """Cleans a rule's log-probabilities, so that no child can sort before its parent.

    NaN becomes -inf. Anything from zero up, -0.0 included, becomes 0.0.
    """
    return jnp.where(log_probs >= 0, 0.0, jnp.where(jnp.isnan(log_probs), -jnp.inf, log_probs))


def _deepen(
    frontier: Frontier, tokens: Array, log_probs: Array, keep: int
) -> tuple[Frontier, Int[Array, " paths"]]:
    """The next frontier, and where in this one each of its paths comes from."""
    shared = tokens.ndim == 1
    path, child = _pairs(len(frontier.log_prob), tokens.shape[-1], keep, shared)
    pair = child if shared else (path, child)
    scores = frontier.log_prob[path] + _cleaned(log_probs)[pair]
    log_prob, best = top_k(scores, min(keep, len(path)))
    source = jnp.asarray(path, jnp.int32)[best]
    paths = jnp.column_stack([frontier.tokens[source], tokens[pair][best]])
    return Frontier(paths, log_prob), source


_Level = tuple[Array, Array, Array]
"""For each path of one depth: its last token, its parent in the level above, and its score."""


def _unrolled(root: Array, children: Children, keeps: list[int]) -> list[_Level]:
    frontier, levels = Frontier(root[None, None], jnp.zeros(1, jnp.float32)), []
    for depth, keep in enumerate(keeps):
        frontier, source = _deepen(frontier, *children(depth, frontier), keep)
        levels.append((frontier.tokens[:, -1], source, frontier.log_prob))
    return levels


def _looped(root: Array, children: Children, keeps: list[int]) -> list[_Level]:
    def step(frontier: Frontier, depth: Array) -> tuple[Frontier, _Level]:
        (tokens, log_prob), source = _deepen(frontier, *children(depth, frontier), keeps[0])
        return Frontier(tokens[:, 1:], log_prob), (tokens[:, -1], source, log_prob)

    first = Frontier(
        jnp.full((keeps[0], len(keeps)), -1).at[:, -1].set(root),
        jnp.full(keeps[0], -jnp.inf, jnp.float32).at[0].set(0),
    )

    def scan(_: Array, unroll: bool = False) -> _Level:
        return lax.scan(step, first, jnp.arange(len(keeps)), unroll=unroll)[1]

    # On a GPU, each turn of a loop would be a CUDA graph of its own, which the host must launch.
    columns = by_device(root, other=scan, cuda=functools.partial(scan, unroll=True))
    return list(zip(*columns, strict=True))


def _depth_by_depth(
    root: Array, children: Children, budget: int, depth: int, beam: int | None, loop: bool
) -> Tree:
    # A node's ancestors count against the budget too, so deeper levels keep fewer paths.
    keeps = [min(beam or budget, budget - level) for level in range(depth)]
    zero = jnp.zeros(1, jnp.int32)
    levels = [(root[None], zero, zero, jnp.zeros(1, jnp.float32))]
    offset = 0  # of the level above, in the concatenation of all levels
    for tokens, source, scores in (_looped if loop else _unrolled)(root, children, keeps):
        above = len(levels[-1][0])
        levels.append((tokens, offset + source, jnp.full_like(source, len(levels)), scores))
        offset += above

    token, parent, depths, log_prob = map(jnp.concatenate, zip(*levels, strict=True))
    return _best_nodes(token, parent, depths, log_prob, budget, depth)


def _best_nodes(
    token: Array, parent: Array, depths: Array, log_prob: Array, budget: int, depth: int
) -> Tree:
    """The tree of the best candidate nodes, which come root first and in order of depth."""
    padding = max(0, budget + 1 - len(token))
    log_prob, chosen = top_k(jnp.pad(log_prob, (0, padding), constant_values=-jnp.inf), budget + 1)
    valid = log_prob > -jnp.inf
    chosen = jnp.where(valid, chosen, 0)
    new_parent = jnp.argmax(parent[chosen][:, None] == chosen, axis=1)
    return Tree(
        token=token[chosen],
        parent=jnp.where(jnp.arange(budget + 1) > 0, new_parent, -1),
        depth=jnp.where(valid, depths[chosen], 1),
        log_prob=log_prob,
        valid=valid,
        max_depth=depth,
    )


def _all_at_once(root: Array, rule: BySlot, paths: Paths, budget: int) -> Tree:
    """Grows the tree by scoring every path that could be in it, all at once.

    On a GPU that takes a fifth of the kernel launches of growing it a depth at a time.
    """
    depth, steps = len(paths.ranks), jnp.pad(_cleaned(rule.log_probs), [(0, 0), (1, 0)])
    log_prob = jnp.zeros(len(paths.depth), jnp.float32)
    for slot, ranks in enumerate(paths.ranks):
        log_prob += steps[slot, ranks]
    token = jnp.append(root, rule.tokens[paths.depth[1:] - 1, paths.last_rank[1:] - 1])
    parent, depths = jnp.asarray(paths.parent), jnp.asarray(paths.depth)
    return _best_nodes(token, parent, depths, log_prob, budget, depth)


def _node_by_node(
    root: Array, children: Children, budget: int, depth: int, floor: Array | None
) -> Tree:
    """Grows the same tree a node at a time, and runs the rule only on the paths in it.

    That is `depth` times less work than a depth at a time, in `budget` steps, which suits a CPU.
    """

    @jax.jit  # so that it is traced once
    def offers(path: Array, at: Array, log_prob: Array) -> tuple[Array, Array]:
        tokens, log_probs = children(
            jnp.minimum(at, depth - 1), Frontier(path[None], log_prob[None])
        )
        return tokens[0], jnp.where(at < depth, log_prob + _cleaned(log_probs[0]), -jnp.inf)

    def add(
        node: Array, carry: tuple[Tree, Array, Array, Array]
    ) -> tuple[Tree, Array, Array, Array]:
        tree, paths, tokens, scores = carry
        offered = offers(paths[node], tree.depth[node], tree.log_prob[node])
        tokens, scores = tokens.at[node].set(offered[0]), scores.at[node].set(offered[1])
        best = scores.max(1)
        parent = jnp.where(best == best.max(), tree.depth[:-1], depth).argmin()
        child = scores[parent].argmax()
        token, valid = tokens[parent, child], best[parent] > -jnp.inf
        new = Tree(
            token=jnp.where(valid, token, root),
            parent=jnp.where(valid, parent, 0),
            depth=jnp.where(valid, tree.depth[parent] + 1, 1),
            log_prob=best[parent],
            valid=valid,
            max_depth=depth,
        )
        tree = jax.tree.map(lambda column, x: column.at[node + 1].set(x), tree, new)
        paths = paths.at[node + 1].set(jnp.append(paths[parent, 1:], token))
        return tree, paths, tokens, scores.at[parent, child].set(-jnp.inf)

    def is_worthwhile(turn: tuple[Array, Any]) -> Array:
        node, (tree, *_) = turn
        return jnp.asarray((node == 0) | (node < budget) & (tree.log_prob[node] >= floor))

    tree = Tree.root_only(root).padded(budget + 1, depth)
    paths = jnp.full((budget + 1, depth), -1).at[0, -1].set(root)
    size = (budget, len(jax.eval_shape(offers, paths[0], tree.depth[0], tree.log_prob[0])[0]))
    pool = (jnp.zeros(size, jnp.int32), jnp.full(size, -jnp.inf, jnp.float32))
    carry = (tree, paths, *pool)
    if floor is None:
        carry = lax.fori_loop(0, budget, add, carry)
    else:
        first = (jnp.int32(0), carry)
        _, carry = lax.while_loop(is_worthwhile, lambda turn: (turn[0] + 1, add(*turn)), first)
    return carry[0]


def grow(
    root: Int[Array, ""],
    children: Children,
    *,
    budget: int,
    depth: int,
    beam: int | None = None,
    loop: bool = False,
    floor: Float[Array, ""] | None = None,
) -> Tree:
    """The `budget` most probable paths, in descending score, shallower first among equals.

    Every prefix of the result is the best tree of its size. If fewer than `budget` paths are
    possible, the rest of the nodes are padding.

    Args:
        root: The token of node 0.
        children: A function of a depth, counted from 0, and the `Frontier` of paths that end there.
            It returns their children's tokens and log-probabilities, each as `[paths, width]`, or
            as `[width]` and best first if all paths have the same children.
        budget: The number of draft nodes, not counting the root.
        depth: The longest path allowed.
        beam: Keeps at most this many paths at each depth, and so gives up exactness.
        loop: Compiles the rule once, not once for each depth. It then gets a traced depth and
            frontiers of one size: tokens are padded in front with -1, and spare paths score -inf.
            It must give each path its own children.
        floor: A draft's `floor`. With `loop`, a CPU stops at the first node that scores less.
    """
    depth = min(depth, budget)
    if depth == 0:
        return Tree.root_only(root)

    def by_depth(root: Array) -> Tree:
        return _depth_by_depth(root, children, budget, depth, beam, loop)

    def at_once(root: Array) -> Tree:
        assert isinstance(children, BySlot)
        paths = possible_paths(budget, depth, children.tokens.shape[-1])
        return by_depth(root) if paths is None else _all_at_once(root, children, paths, budget)

    def by_node(root: Array) -> Tree:
        return _node_by_node(root, children, budget, depth, floor)

    if beam is None and isinstance(children, BySlot):
        return by_device(root, other=by_depth, cuda=at_once)
    if not loop or beam is not None:
        return by_depth(root)
    return by_device(root, other=by_node, cuda=by_depth)
