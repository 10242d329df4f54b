import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ddtree_jax.tree import Beam, BestFirst, Tree, Widths, sglang
from ddtree_jax.tree.names import parse_shape
from ddtree_jax.tree.ngrams import ORDER, Counts
from tests.tree.test_growth import build, by_heap, log_softmax, paths

LOGITS = 2 * np.random.default_rng(0).normal(size=(10, 3, 9))


@pytest.mark.parametrize(
    ("shape", "widths", "temperature"),
    [
        (BestFirst(9, depth=2, width=3, temperature=0.5), (3, 3), 0.5),
        (Widths(widths=(3, 1, 2)), (3, 1, 2), 1),
    ],
)
def test_limits_and_patterns_equal_a_heap(shape, widths, temperature):
    for row, tree in zip(log_softmax(LOGITS / temperature), build(shape, LOGITS), strict=True):

        def children(path, row=row):
            best = np.argsort(-row[len(path)])[: widths[len(path)]]
            return [(token, row[len(path), token]) for token in best]

        wanted = by_heap(children, len(widths), shape.budget or 99)
        assert paths(tree) == [path for path, _ in wanted]


def test_a_beam_keeps_the_best_paths_of_each_depth():
    for row, tree in zip(log_softmax(LOGITS), build(Beam(6, width=2), LOGITS), strict=True):
        wanted = set()
        for depth in (1, 2, 3):
            every = list(itertools.product(range(9), repeat=depth))
            scores = row[np.arange(depth), every].sum(-1)
            wanted |= {every[n] for n in np.argsort(-scores)[:2]}
        assert set(paths(tree)) == wanted


def test_a_subclass_that_grows_its_own_way_is_not_taken_for_nested():
    class Limited(BestFirst):
        pass

    class Own(BestFirst):
        def __call__(self, draft): ...

    assert (Limited.nested, Own.nested, Own().name) == (True, False, "Own")


@pytest.mark.parametrize(
    "name",
    ["beam", "best-first:depth=3,temperature=0.7", "widths:widths=4x2", "noise-aware:ngram=false"],
)
def test_a_name_gives_the_shape_of_that_name(name):
    assert parse_shape(name).name == name


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("best-first:3", "once for each of shortlist, depth, width, temperature"),
        ("best-first:depth=2,depth=3", "once for each"),
        ("best-first:depth=1.5", "whole number"),
        ("best-first:temperature=0", "above 0"),
        ("beam:width=-1", "positive number"),
        ("widths:2x0", "whole number from 1"),
        ("ngram:shortlist=1", "true or false"),
    ],
)
def test_a_bad_option(name, message):
    with pytest.raises(ValueError, match=message):
        parse_shape(name)


def test_counts_give_the_smoothed_probabilities_of_a_counter():
    tokens = np.random.default_rng(0).choice(4, 3000, p=[0.6, 0.25, 0.1, 0.05]).astype(np.int32)
    tokens[2::3] = tokens[::3]
    is_answer, seen = np.arange(3000) >= 100, collections.Counter()
    for end in np.flatnonzero(is_answer) + 1:
        seen.update(tuple(tokens[end - n : end]) for n in range(ORDER + 1))
    histories = np.array([[0, 0, 0, 0, 0], [0, 1, 0, 0, 1], [9, 9, 9, 9, 2]])
    options = np.tile([0, 1, 2, 7], (3, 1))
    found = jax.jit(Counts.probabilities)(
        Counts.of([(tokens, is_answer)], 2**14), histories, options
    )
    for history, row in zip(histories.tolist(), found, strict=True):
        wanted = np.array([(seen[(token,)] + 0.5) / 2901 for token in options[0]])
        for n in range(1, ORDER):
            np.testing.assert_allclose(row[n - 1], wanted, rtol=0.6)
            joint = np.array([seen[(*history[-n:], token)] for token in options[0]])
            wanted = (joint + 4 * wanted) / (seen[tuple(history[-n:])] + 4)
        np.testing.assert_allclose(row[-1], wanted, rtol=0.6)


def test_sglangs_chain_rule():
    candidates = jnp.array([[9, 1, 2, 3], [9, 1, 0, 3], [9, 0, 2, 3]])
    length, bonus = sglang.accept_length_and_bonus(candidates, jnp.array([[1, 2, 3, 4]] * 3))
    assert (length.tolist(), bonus.tolist()) == ([3, 1, 0], [4, 2, 1])


def test_sglangs_tree_buffers():
    columns = ([7] * 6, [-1, 0, 0, 2, 0, 0], [0, 1, 1, 2, 1, 1], [0.0] * 6, [True] * 5 + [False])
    trees = Tree(*(jnp.array([column] * 2) for column in columns), 2)
    buffers = jax.jit(sglang.verify_buffers)(trees, jnp.array([1, 3]))
    assert buffers.positions[1].tolist() == [3, 4, 4, 5, 4, 4]
    assert buffers.retrieve_index[1].tolist() == [6, 7, 8, 9, 10, 11]
    assert buffers.retrieve_next_token[1].tolist() == [1, -1, 3, -1, -1, -1]
    assert buffers.retrieve_next_sibling[1].tolist() == [-1, 2, 4, -1, -1, -1]
    second = sglang.full_mask(buffers.mask, [1, 3])[6 * 7 :].reshape(6, 9)
    assert second[3].tolist() == [1, 1, 1, 1, 0, 1, 1, 0, 0]
