"""A cache's own operations, against reading the same tokens afresh."""

import jax
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.decode.state import put_rows, take_rows
from ddtree_jax.layers.attention import WindowCache
from ddtree_jax.layers.cache import AcceptedPath, each_cache
from ddtree_jax.layers.skeleton import Scope, abstract
from ddtree_jax.ops.mesh import make_mesh
from ddtree_jax.targets.families import declare_target
from tests import cases

CASES = [
    "qwen2-sliding-target",
    pytest.param("qwen3.5-hybrid", marks=pytest.mark.slow),
    pytest.param("glm5-indexer", marks=pytest.mark.exhaustive),
]


def start(case, *rows):
    requests = [dd.Request(cases.prompts(case)[row], max_new_tokens=9) for row in rows]
    return cases.prefill(*cases.pair(case), dd.new_state(*cases.pair(case), requests))


def answers(case, state):
    sequences = cases.run(*cases.pair(case), state, dd.BestFirst(3)).sequences
    return [sequences.answer(row) for row in range(state.rows)]


def expected(case, *rows):
    return [cases.expected(case)["rows"][row]["token_ids"][:9] for row in rows]


@pytest.mark.parametrize("case", CASES)
def test_rows_are_taken_and_put_and_capacity_grows_and_shrinks(case):
    target, take = cases.pair(case)[0], jax.jit(take_rows, static_argnums=3)
    grown = take(target, start(case, 0, 1), np.array([1, 0]), 1024)
    state = take(target, grown, np.array([0, 1]), 512)
    assert (grown.capacity, answers(case, state)) == (1024, expected(case, 1, 0))
    state = jax.jit(put_rows)(target, state, np.array([2, 0]), start(case, 2, 3))
    assert answers(case, state) == expected(case, 3, 0)


@pytest.mark.parametrize(
    ("case", "kept"), [("qwen3", 3), ("qwen2-sliding-target", 0), ("qwen3.5-hybrid", 0)]
)
def test_a_row_goes_back_to_the_prefix_that_all_its_caches_can_keep(case, kept):
    """Neither a window that has moved on nor a recurrent state can be unwound."""
    models, prompt = cases.pair(case), cases.prompts(case)[2]
    old = cases.prefill(*models, dd.new_state(*models, [[*prompt[:3], 9, 9, 9, 9]]))
    caches = (old.cache, old.drafter_cache)
    each = each_cache(lambda cache: cache.reusable(old.sequences.length, np.array([3])), caches)
    length = np.min(jax.tree.leaves(each), axis=0)
    cache, drafter_cache = each_cache(lambda cache: cache.keep_prefix(length), caches)
    fresh = dd.new_state(*models, [prompt])
    sequences = fresh.sequences.replace(length=jax.numpy.asarray(length))
    state = fresh.replace(sequences=sequences, cache=cache, drafter_cache=drafter_cache)
    logits = cases.draft(*models, cases.prefill(*models, state)).logits[0]
    assert length == [kept]
    np.testing.assert_allclose(logits, cases.arrays(case)["draft_logits"], atol=1e-4)


def numbers_in_each_layer(config, capacity):
    """Of one row's cache, at the sizes that transformers gives a family by default."""
    mesh = make_mesh()
    target = abstract(declare_target(config, Scope(mesh)), mesh, "bfloat16")
    caches = jax.eval_shape(lambda: target.empty_cache(1, capacity))
    return [sum(x.size for x in jax.tree.leaves(cache)) for cache in caches]


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({"model_type": "deepseek_v3"}, [576, 576]),
        ({"model_type": "glm_moe_dsa", "index_topk_pattern": "FS"}, [576 + 128, 576]),
    ],
)
def test_a_latent_cache_holds_only_the_latents_and_the_indexers_keys(config, wanted):
    found = numbers_in_each_layer(config | {"num_hidden_layers": 2}, 4096)
    assert found == [4096 * numbers for numbers in wanted]


@pytest.mark.parametrize(
    ("config", "numbers"),
    [
        ({"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}, 512 * 2 * 4 * 256),
        ({"model_type": "gemma3_text"}, 4096 * 2 * 4 * 256),
        ({"model_type": "gpt_oss"}, 128 * 2 * 8 * 64),
        ({"model_type": "qwen3", "use_sliding_window": True}, 4096 * 2 * 32 * 128),
    ],
)
def test_a_sliding_layer_holds_only_its_window(config, numbers):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    short, long = (numbers_in_each_layer(config | layers, size) for size in (8192, 32_768))
    assert (short[0], long[0], long[1]) == (numbers, numbers, 4 * short[1])


def test_a_window_holds_its_last_tokens_through_growth_and_paths_longer_than_itself():
    cache, held = WindowCache(*np.zeros((2, 1, 1, 3, 1), "f"), window=5), 0
    for count, capacity in [(3, 16), (1, 16), (7, 32), (0, 32), (2, 64)]:
        tokens = np.arange(held + 1, held + 9, dtype="f").reshape(1, 1, 1, 8, 1)
        path = AcceptedPath(np.arange(8)[None], np.array([count]), np.array([held]))
        cache = jax.jit(WindowCache.commit)(cache, (tokens, tokens), path).resize(capacity)
        held += count
        wanted = np.zeros(5)
        for position in range(held):
            wanted[position % 5] = position + 1
        np.testing.assert_array_equal(cache.keys.ravel(), wanted)
        assert cache.reusable(held, np.array([2, 99])).tolist() == [2 * (held <= 5), held]
