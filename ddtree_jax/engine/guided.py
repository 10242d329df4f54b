"""The host's part of a round under a grammar: it builds the trees, and computes the masks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ddtree_jax.engine.request import Job
from ddtree_jax.grammar.guesses import Guesser
from ddtree_jax.grammar.guide import Guide
from ddtree_jax.grammar.search import depth_limit, search
from ddtree_jax.grammar.vocabulary import vocabulary_of
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import BestFirst, Chain, Draft, Shape, Tree

# The whole batch waits for the masks of each row's tree.
_MASK_SECONDS = 0.2


class Steering(NamedTuple):
    """The host's state for a row that is decoded under a grammar."""

    guide: Guide
    guesser: Guesser

    def commit(self, tokens: Sequence[int]) -> None:
        self.guide.commit(tokens)
        self.guesser.learn(tuple(tokens))


def steering_for(target: Target, job: Job) -> Steering | None:
    if not job.is_guided:
        return None
    vocabulary = vocabulary_of(target.tokenizer, target.config.vocab_size)
    limit, salt = job.request.max_reasoning_tokens, job.request.cache_salt
    guide = Guide(vocabulary, job.constraint, job.stop_ids, job.reasoning, limit, salt)
    return Steering(guide, Guesser(vocabulary))


def legal_trees(blind: Tree, drafts: Draft, shape: Shape, steering: Mapping[int, Steering]) -> Tree:
    """The shape's own trees, with those of the rows in `steering` built under their grammars."""
    drafts = jax.device_get(drafts) if steering else drafts
    width = 1 if isinstance(shape, Chain) else shape.width if isinstance(shape, BestFirst) else None
    depth = blind.max_depth if isinstance(shape, BestFirst) and shape.depth else depth_limit(blind)
    trees = [row_of(blind.replace(max_depth=depth), row) for row in range(len(blind.token))]
    # Several hosts must all build the same trees, so the search cannot have a time limit.
    seconds = _MASK_SECONDS if jax.process_count() == 1 else math.inf
    for row, (guide, guesser) in steering.items():
        trees[row] = search(guide, guesser, row_of(drafts, row), trees[row], width, seconds)
    stacked: Tree = jax.tree.map(lambda like, *x: np.array(x, like.dtype), trees[0], *trees)
    return stacked


def row_of(batch: Any, row: int) -> Any:
    return jax.tree.map(lambda x: x[row], batch)


def masks_for(target: Target, tree: Tree, steering: Mapping[int, Steering]) -> np.ndarray:
    """The tokens that may follow each node, as bit masks."""
    masks = np.full((*tree.token.shape, -(-target.config.vocab_size // 32)), 2**32 - 1, np.uint32)
    for row, (guide, _) in steering.items():
        masks[row] = guide.masks(tree.token[row].tolist(), tree.parent[row].tolist())
    return masks


def roots_only(roots: np.ndarray, nodes: int = 1, max_depth: int = 0) -> Tree:
    """A tree of just its root for each row, on the host, padded to so many nodes."""
    is_root = np.tile(np.arange(nodes) == 0, (len(roots), 1))
    columns: list[Any] = [
        x.astype(np.int32) for x in (roots[:, None].repeat(nodes, 1), -1 * is_root, ~is_root)
    ]
    columns += [np.where(is_root, 0, -np.inf).astype(np.float32), is_root, max_depth]
    return Tree(*columns)
