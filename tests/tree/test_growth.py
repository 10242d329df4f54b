import functools
import heapq
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ddtree_jax.tree import BestFirst, Chain, Draft, Selector, grow
from ddtree_jax.tree.growth import _all_at_once, _depth_by_depth
from ddtree_jax.tree.paths import possible_paths

ROOT = 3


def build(shape, logits, **rest):
    roots = jnp.full(len(logits), ROOT)
    drafts = Draft(roots, roots, jnp.asarray(logits, jnp.float32), **rest)
    trees = jax.device_get(jax.jit(jax.vmap(shape))(drafts))
    return [jax.tree.map(lambda x, i=i: x[i], trees) for i in range(len(logits))]


def paths(tree):
    found = {0: ()}
    for node in np.flatnonzero(tree.valid)[1:]:
        assert tree.parent[node] < node
        found[node] = (*found[tree.parent[node]], int(tree.token[node]))
        assert tree.depth[node] == len(found[node]) <= tree.max_depth
    return list(found.values())[1:]


def by_heap(children, depth, budget):
    heap, best = [(0.0, 0, ())], []
    while heap and len(best) <= budget:
        cost, length, path = heapq.heappop(heap)
        best.append((path, -cost))
        for token, log_prob in children(path) if length < depth else []:
            if log_prob > -np.inf:
                heapq.heappush(heap, (cost - log_prob, length + 1, (*path, token)))
    return best[1:]


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


@pytest.mark.parametrize(("slots", "vocab", "budget"), [(4, 9, 1), (7, 30, 12), (3, 300, 100)])
def test_best_first_equals_a_heap(slots, vocab, budget):
    random = np.random.default_rng(budget)
    logits = random.normal(size=(40, slots, vocab)) * random.uniform(0.5, 5, (40, slots, 1))
    for row, tree in zip(log_softmax(logits), build(BestFirst(budget), logits), strict=True):
        wanted = by_heap(lambda path, row=row: enumerate(row[len(path)]), slots, budget)
        assert set(paths(tree)) == {path for path, _ in wanted}
        np.testing.assert_allclose(tree.log_prob[1:], [score for _, score in wanted], atol=1e-5)
        assert (tree.token[0], tree.parent[0], tree.log_prob[0]) == (ROOT, -1, 0)


@pytest.mark.parametrize(("slots", "width", "budget"), [(1, 1, 1), (2, 3, 20), (9, 40, 40)])
def test_scoring_every_possible_path_at_once_gives_the_same_tree(slots, width, budget):
    """From nearly certain slots, which give a chain, to flat ones, which give a fan."""
    random = np.random.default_rng(budget)
    logits = random.normal(size=(60, slots, width)) * np.geomspace(0.1, 30, 60)[:, None, None]
    logits[0, :, 2:] = -np.inf

    def at_once(draft):
        rule = draft.children(width)
        return _all_at_once(draft.root, rule, possible_paths(budget, slots, width), budget)

    found, wanted = build(at_once, logits), build(BestFirst(budget), logits)
    for one, other in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(one.log_prob, other.log_prob)
        is_tied = len(set(one.log_prob[one.valid])) < one.valid.sum()
        assert paths(one) == paths(other) or (is_tied and len(paths(one)) == len(paths(other)))


def test_too_many_possible_paths_are_not_listed():
    assert possible_paths(63, 15, 63) is not None
    assert possible_paths(255, 15, 255) is None


def test_a_smaller_budget_is_a_prefix_even_with_ties():
    logits = np.random.default_rng(0).integers(0, 3, (30, 3, 5))
    for small, large in zip(*(build(BestFirst(n), logits) for n in (6, 20)), strict=True):
        assert paths(small) == paths(large)[:6]


def test_certain_impossible_tied_and_broken_logits():
    never = -np.inf
    certain, two_ways, broken, tied = build(
        BestFirst(20),
        [
            [[0, never, never], [never, 0, never]],
            [[0, 0, never], [never, never, 5]],
            [[0, 1, 2], [np.nan, 0, 0]],
            [[0, 0, 0], [0, 0, 0]],
        ],
    )
    assert paths(certain) == [(0,), (0, 1)]
    assert certain.predicted_length() == 3
    assert paths(two_ways) == [(0,), (1,), (0, 2), (1, 2)]
    assert paths(broken) == [(2,), (1,), (0,)]
    assert paths(tied) == [(0,), (1,), (2,), *itertools.product(range(3), repeat=2)]
    for tree in (certain, two_ways, broken, tied):
        assert len(tree.token) == 21
        assert not np.isnan(tree.log_prob).any()


def test_the_chain_takes_first_choices_from_a_reduced_vocabulary():
    logits = np.random.default_rng(0).normal(size=(5, 4, 6))
    vocabulary = np.tile(np.arange(6) * 10, (5, 1))
    for row, tree in zip(logits, build(Chain(), logits, vocabulary=vocabulary), strict=True):
        assert paths(tree)[-1] == tuple(10 * row.argmax(-1))
        assert len(tree.token) == 5


def test_a_selector_scores_children_by_their_parent():
    random = np.random.default_rng(0)
    tokens = np.array([[random.permutation(20)[:4] for _ in range(3)] for _ in range(30)])
    scores = 2 * random.normal(size=(30, 3, 4, 4))
    scores[:, 0] = scores[:, 0, :1]

    def children(row, path):
        before = tokens[row, len(path) - 1].tolist().index(path[-1]) if path else 0
        return zip(tokens[row, len(path)], log_softmax(scores[row, len(path), before]), strict=True)

    trees = build(BestFirst(10), np.zeros((30, 3, 20)), selector=Selector(tokens, scores))
    for row, tree in enumerate(trees):
        assert paths(tree) == [p for p, _ in by_heap(functools.partial(children, row), 3, 10)]


def test_a_beam_bounds_each_depth():
    draft = Draft(jnp.array(ROOT), jnp.array(1), jnp.zeros((3, 8)))
    tree = jax.jit(lambda d: grow(d.root, d.children(8), budget=9, depth=3, beam=2))(draft)
    assert np.bincount(tree.depth[tree.valid]).tolist() == [1, 2, 2, 2]


@pytest.mark.parametrize(("budget", "depth"), [(1, 1), (6, 2), (20, 5), (50, 3)])
def test_a_looped_rule_gives_the_unrolled_tree_on_any_platform(budget, depth):
    """Scores tie often, some are impossible, and 50 nodes are more than there are paths."""
    random = np.random.default_rng(budget)
    table = jnp.asarray(random.choice([0, -0.5, -1, -np.inf, np.nan], (depth, 7, 3)), "f")

    def children(at, frontier):
        last = frontier.tokens[:, -1]
        return (last[:, None] + jnp.arange(1, 4)) % 7, table[at, last]

    def grown(loop):
        return jax.jit(
            lambda: grow(jnp.int32(2), children, budget=budget, depth=depth, loop=loop)
        )()

    on_a_gpu = jax.jit(lambda: _depth_by_depth(jnp.int32(2), children, budget, depth, None, True))
    unrolled = grown(False)
    for tree in (grown(True), on_a_gpu()):
        jax.tree.map(np.testing.assert_array_equal, tree, unrolled)
