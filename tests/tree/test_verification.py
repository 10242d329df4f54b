import jax
import numpy as np

from ddtree_jax.tree import Tree, accepted_path

NODES, MAX_DEPTH, VOCAB = 40, 6, 3


def random_tree(random):
    token, parent, depth = [0], [-1], [0]
    while len(token) < NODES:
        at, new = int(random.integers(len(token))), int(random.integers(VOCAB))
        if depth[at] < MAX_DEPTH and (at, new) not in zip(parent, token, strict=True):
            token, parent, depth = [*token, new], [*parent, at], [*depth, depth[at] + 1]
    valid = np.arange(NODES) < random.integers(1, NODES + 1)
    return Tree(*map(np.array, (token, parent, depth)), np.zeros(NODES), valid, MAX_DEPTH)


def walk(tree, choice):
    path = [0]
    for node in range(1, NODES):
        follows = tree.parent[node] == path[-1] and tree.token[node] == choice[path[-1]]
        path += [node] if follows and tree.valid[node] else []
    return path


def test_the_accepted_path_equals_a_walk():
    random, follow, lengths = np.random.default_rng(0), jax.jit(accepted_path), set()
    for _ in range(400):
        tree, choice = random_tree(random), random.integers(VOCAB, size=NODES)
        nodes, count = follow(tree, choice)
        assert nodes.tolist()[: int(count)] == walk(tree, choice)
        lengths.add(int(count))
    assert lengths >= {1, 2, 3, 4, 5}


def test_ancestors_are_those_reached_through_parents():
    tree = random_tree(np.random.default_rng(1))
    wanted = np.eye(NODES, dtype=bool)
    for node in range(1, NODES):
        wanted[node] |= wanted[tree.parent[node]]
    np.testing.assert_array_equal(jax.jit(Tree.ancestors)(tree), wanted)
