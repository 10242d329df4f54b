"""Flat tokens, against a rectangle of whole sequences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.decode.round import block_mask, flat_tokens
from ddtree_jax.layers import conversion
from ddtree_jax.layers.cache import AcceptedPath
from ddtree_jax.ops.flat import Flat
from ddtree_jax.tree import Tree
from tests import cases
from tests.pallas.conditions import needs_cpu_kernels

pytestmark = pytest.mark.slow

WIDTH, TOKENS, PROMPT = 6, 14, 9
# A tree, a plain step, an idle row, and a chunk of a prompt.
PARENTS = [[-1, 0, 0, 1, 2], [-1], [], [-1, 0, 1, 2, 3, 4]]


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_packing_lays_the_rows_end_to_end_and_spreading_undoes_it(groups):
    random = np.random.default_rng(groups)
    for counts in random.integers(0, 5, (5, 6)):
        x = random.normal(size=(6, 2, 4)).astype(np.float32)
        tokens = 1 + counts.reshape(groups, -1).sum(1).max()
        flat = Flat.of(jnp.array(counts), 4, groups, tokens).replace(finite=False)
        packed = np.where(flat.is_live[:, None], flat.pack(x, axis=2), np.nan)
        wanted = np.concatenate([row[:, :count] for row, count in zip(x, counts, strict=True)], 1)
        found = np.concatenate([g[:, :n] for g, n in zip(packed, flat.totals, strict=True)], 1)
        np.testing.assert_array_equal(found, wanted)
        exists = np.arange(4) < counts[:, None, None]
        np.testing.assert_array_equal(flat.spread(packed, axis=2), np.where(exists, x, 0))


def path_to(parents, node):
    return [] if node < 0 else [*path_to(parents, parents[node]), node]


@jax.jit
def shared_pass(target, state, tree, counts, leaves):
    """The nodes' logits, and those of one more token once the paths to `leaves` are committed."""
    length, ancestors = state.sequences.length, jax.vmap(Tree.ancestors)(tree)
    flat = flat_tokens(target, counts, WIDTH, TOKENS)
    forward = target(
        tree.token, state.cache, block_mask(length, tree.depth, ancestors).replace(flat=flat)
    )
    assert forward.outputs[-1].shape[:2] == (1, TOKENS)
    path = AcceptedPath(leaves, (leaves >= 0).sum(1), length)
    cache, one = target.commit(state.cache, forward, path), jnp.ones((len(counts), 1), jnp.int32)
    after = target(one, cache, block_mask(length + path.count, 0 * one, one[..., None] > 0))
    logits = flat.spread(target.logits(forward.outputs[-1], flat))
    return logits, target.logits(after.outputs[-1])[:, 0]


def check(target, compare):
    random = np.random.default_rng(0)
    prompts, tokens = random.integers(1, 90, (4, PROMPT)), random.integers(1, 90, (4, WIDTH))
    state = cases.prefill(target, None, dd.new_state(target, None, prompts.tolist()))
    parents = np.array([[*each, *[-1] * (WIDTH - len(each))] for each in PARENTS])
    paths = [[path_to(each, node) for node in range(WIDTH)] for each in parents]
    depth = np.array([[len(path) - 1 for path in each] for each in paths])
    tree = Tree(tokens, parents, depth, 0.0 * depth, depth >= 0, WIDTH - 1)
    counts = np.array(list(map(len, PARENTS)))
    accepted = [each[count - 1] if count else [] for each, count in zip(paths, counts, strict=True)]
    leaves = np.array([[*path, *[-1] * (WIDTH - len(path))] for path in accepted])
    logits, following = shared_pass(target, state, tree, counts, leaves)

    places = [(row, node) for row, count in enumerate(counts) for node in range(count)]
    texts = [[*prompts[row], *tokens[row, paths[row][node]]] for row, node in places]
    texts += [[*prompts[row], *tokens[row, path], 1] for row, path in enumerate(accepted)]
    padded = np.array([[*text, *[0] * (PROMPT + WIDTH + 1 - len(text))] for text in texts])
    whole = cases.forward(target, padded)[0]
    wanted = np.array([whole[n, len(text) - 1] for n, text in enumerate(texts)])
    compare(np.concatenate([logits[tuple(np.array(places).T)], following]), wanted)


@pytest.mark.parametrize(
    "case",
    [
        "qwen2-sliding-target",
        "qwen3.5-hybrid",
        pytest.param("glm5-indexer", marks=pytest.mark.exhaustive),
    ],
)
def test_a_tree_a_plain_step_and_a_chunk_of_a_prompt_share_a_pass(case):
    check(cases.pair(case)[0], lambda *both: np.testing.assert_allclose(*both, atol=2e-4))


@needs_cpu_kernels
@pytest.mark.parametrize("options", [{"weights": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_on_the_cpu_kernels_they_keep_their_bits(options, monkeypatch):
    monkeypatch.setattr(conversion, "is_large", lambda _: True)
    target = dd.load_target(cases.FIXTURES / "qwen2-sliding-target/target", **options)
    assert target.backend.skips_padding
    check(target, np.testing.assert_array_equal)


@needs_cpu_kernels
@pytest.mark.parametrize(
    "case",
    [
        "qwen3.5-hybrid",
        *(
            pytest.param(case, marks=pytest.mark.exhaustive)
            for case in ("glm5-indexer", "gemma4", "gpt-oss", "qwen3-moe")
        ),
    ],
)
def test_padding_that_the_kernels_skip_reaches_no_token(case, monkeypatch):
    """They leave whatever was in memory there, which this makes NaN."""
    from ddtree_jax.ops.matmul import packed

    def poisoned(x, *rest, live=None, multiply=packed.multiply, **options):
        result = multiply(x, *rest, live=live, **options)
        is_padding = False if live is None else (jnp.arange(x.shape[-2]) >= live)[:, None]
        return jnp.where(is_padding, jnp.nan, result)

    monkeypatch.setattr(conversion, "is_large", lambda _: True)
    monkeypatch.setattr(packed, "multiply", poisoned)
    target = dd.load_target(cases.FIXTURES / case / "target", dtype="float32")
    check(target, lambda *both: np.testing.assert_allclose(*both, atol=2e-4))
