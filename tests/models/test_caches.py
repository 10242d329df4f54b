"""A cache's own operations, against reading the same tokens afresh."""

import jax
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.decode.state import put_rows, take_rows
from ddtree_jax.layers.cache import each_cache
from tests import cases

CASES = ["qwen2-sliding-target", pytest.param("qwen3.5-hybrid", marks=pytest.mark.slow)]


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
