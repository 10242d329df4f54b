"""Trees whose sizes are chosen in each round."""

import itertools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.decode.sizing import Acceptance, Sizing, best_first
from ddtree_jax.engine import planner
from ddtree_jax.engine.costs import Costs
from ddtree_jax.layers import conversion
from ddtree_jax.tree import Tree, as_shape
from tests import cases, toys
from tests.pallas.conditions import needs_cpu_kernels

pytestmark = pytest.mark.slow

CASE = "qwen2-sliding-target"
counts_of = jax.jit(Sizing.counts, static_argnames="groups")
learn = jax.jit(Sizing.after, static_argnames="groups")


@pytest.fixture(autouse=True)
def _guessed_costs(monkeypatch):
    """No timing may decide a size."""
    monkeypatch.setattr(Costs, "after", lambda costs, *_: costs)
    monkeypatch.setattr(planner, "_costs_path", lambda *_: Path(os.devnull, "costs.json"))


def chains(probabilities):
    """A chain for each row, whose nodes have these path probabilities."""
    scores = np.log(np.pad(probabilities, [(0, 0), (1, 0)], constant_values=1), dtype=np.float32)
    nodes = np.broadcast_to(np.arange(scores.shape[1]), scores.shape)
    return Tree(nodes, nodes - 1, nodes, scores, nodes >= 0, scores.shape[1] - 1)


@pytest.mark.parametrize("seed", range(8))
def test_the_sizes_are_those_with_the_most_profit(seed):
    """Against every choice of sizes, under cost curves with steps and with too little room."""
    random = np.random.default_rng(seed)
    chances = random.uniform(0.5, 1, (4, 3)).cumprod(1)
    seconds = 1 + (random.exponential(0.2, 10) * (random.random(10) < 0.6)).cumsum()
    running = np.arange(4) != seed % 5
    sizing = Sizing(seconds.astype(np.float32), Acceptance.empty())
    floor, live = np.exp(sizing.floor(running, 1)), running.sum()
    rate = 2 * live / seconds[min(3 * live, 9)]

    def profit(sizes):
        return sum(row[:n].sum() for row, n in zip(chances, sizes, strict=True)) - (
            rate * seconds[live + sum(sizes)]
        )

    most = np.maximum((chances >= floor[:, None]).sum(1), 1) * running
    choices = [x for x in itertools.product(*map(range, most + 1)) if live + sum(x) < len(seconds)]
    found = counts_of(sizing, chains(chances), running, 1)
    assert (found - running).tolist() == list(max(choices, key=profit))


def test_a_confident_row_gets_the_nodes_of_a_hopeless_one_in_its_own_group():
    sizing = Sizing(1 + 0.1 * np.arange(6, dtype=np.float32), Acceptance.empty())
    tree = chains([[0.9, 0.8, 0.7, 0.6], [0.01] * 4, [0.9, 0.8, 0.7, 0.6], [0.85, 0.5, 0.4, 0.3]])
    assert counts_of(sizing, tree, np.ones(4, bool), 2).tolist() == [4, 1, 3, 2]


@pytest.mark.parametrize(("claimed", "real"), [(0.9, 0.0), (0.05, 0.9), (0.7, 0.7)])
def test_the_sizes_follow_what_is_accepted_and_not_what_is_claimed(claimed, real):
    random, tree = np.random.default_rng(0), chains([claimed ** np.arange(1, 5)] * 4)
    sizing = Sizing(1 + 0.2 * np.arange(21, dtype=np.float32), Acceptance.empty())
    running, nodes = np.ones(4, bool), np.arange(5)
    for _ in range(150):
        counts = counts_of(sizing, tree, running, 1)
        right = (random.random((4, 5)) < real).cumprod(1)
        path = nodes * (nodes <= np.minimum(right.sum(1), counts - 1)[:, None])
        sizing = learn(sizing, tree, counts, np.where(right, nodes + 1, 99), path, running, 1)
    chance = claimed * sizing.acceptance.correction(jnp.log(claimed))
    assert chance == pytest.approx(real, abs=0.15)
    assert (counts > 1).all() == (real > 0)


@pytest.mark.parametrize("by_score", [False, True])
def test_any_tree_is_put_in_an_order_whose_prefixes_are_trees(by_score):
    def paths(tree):
        found = [()]
        for parent, token in zip(tree.parent[1:].tolist(), tree.token[1:].tolist(), strict=True):
            found.append((*found[parent], token))  # fails unless the parent came first
        return [path for path, valid in zip(found, tree.valid, strict=True) if valid]

    random, order = np.random.default_rng(0), jax.jit(best_first, static_argnames="by_score")
    for _ in range(20):
        parent, depth, valid = [-1], [0], [True]
        for node in range(1, 12):
            parent.append(int(random.integers(node)))
            depth.append(depth[parent[-1]] + 1)
            valid.append(valid[parent[-1]] and random.random() < 0.8)
        scores = random.choice([0.5, 0, -1, -2, -np.inf, np.nan], 12)
        tree = Tree(*map(np.array, (range(12), parent, depth, scores, valid)), 11)
        ordered = order(tree, by_score)
        assert ordered.valid.tolist() == sorted(valid, reverse=True)
        assert (sorted if by_score else list)(paths(ordered)) == (sorted if by_score else list)(
            paths(tree)
        )


def test_a_shape_with_invalid_nodes_pays_only_for_the_rest():
    @as_shape
    def gappy(draft, budget):
        """Two chains of the true letters, of which the first is invalid."""
        depth = jnp.array([0, 1, 2, 1, 2])
        valid = jnp.array([True, False, False, True, True])
        return Tree(draft.root + depth, jnp.array([-1, 0, 1, 0, 3]), depth, 0.0 * depth, valid, 2)

    [reply] = dd.generate(*toys.pair(), [[0]], tree=gappy(4), max_new_tokens=7)
    assert (reply.token_ids, reply.rounds, reply.budgets) == ([*range(1, 8)], [3, 3], [2, 2])


def check_against_plain_decoding(target, drafter, batch_size):
    options = {"max_new_tokens": 24, "temperature": 0.4, "batch_size": batch_size}
    prompts, policy = cases.prompts(CASE), dd.Adaptive(max_nodes=9, always_drafts=True)
    sized = dd.generate(target, drafter, prompts, policy=policy, **options)
    plain = dd.generate(target, None, prompts, **options)
    assert [reply.token_ids for reply in sized] == [reply.token_ids for reply in plain]
    pairs = [pair for reply in sized for pair in zip(reply.rounds, reply.budgets, strict=True)]
    assert all(tokens <= 1 + nodes <= 10 for tokens, nodes in pairs)
    assert len({nodes for _, nodes in pairs}) > 2
    assert max(pairs)[0] > 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", [(1, 1), (2, 2)])
def test_sized_trees_give_plain_decodings_tokens(mesh):
    check_against_plain_decoding(*cases.pair(CASE, mesh), batch_size=2 * mesh[0])


@needs_cpu_kernels
def test_they_do_on_the_cpu_kernels(monkeypatch):
    monkeypatch.setattr(conversion, "is_large", lambda _: True)
    check_against_plain_decoding(*cases.pair.__wrapped__(CASE), batch_size=2)
