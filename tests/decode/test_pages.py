"""The pool of pages: who holds what, what fits, and that no program copies it."""

import dataclasses
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.decode import executables
from ddtree_jax.decode.pool import PageKind
from ddtree_jax.engine import runner
from ddtree_jax.engine.generation import in_order, updates
from ddtree_jax.engine.pages import PageAllocator, PageCopy, PoolLayout
from ddtree_jax.tree import as_shape
from tests import cases, toys

pytestmark = pytest.mark.slow

TEXT, WINDOW, STATE = PageKind(), PageKind(span=8), PageKind(is_row=True)
EXHAUSTIVE = pytest.mark.exhaustive


def allocator(**pages):
    kinds = {"text": TEXT, "window": WINDOW, "state": STATE}
    counts = {kinds[name]: count for name, count in pages.items()}
    return PageAllocator(PoolLayout(4, dict.fromkeys(counts, 1), counts, 1, most_at_once=16))


def test_a_shared_page_is_copied_only_by_whoever_writes_it():
    pages = allocator(text=5, state=2)
    first = pages.empty(0)
    assert pages.claim(first, 0, 10)
    second = pages.share(first, 5)
    assert (second.tables, pages.bytes_in_use) == ({TEXT: [0, 1], STATE: [0]}, 4)
    assert pages.claim(second, 5, 9)
    assert second.tables == {TEXT: [0, 3, 4], STATE: [1]}
    assert pages.copies == [PageCopy(TEXT, 1, 3), PageCopy(STATE, 0, 1)]
    assert not pages.claim(first, 10, 13)
    assert first.tables == {TEXT: [0, 1, 2], STATE: [0]}
    pages.free(second)
    assert pages.claim(first, 10, 13)
    pages.free(first)
    assert pages.bytes_in_use == 0


def test_a_window_gives_back_the_pages_behind_it():
    pages = allocator(text=100, window=8)
    held = pages.empty(0)
    for length in range(0, 384, 16):
        assert pages.claim(held, length, length + 17)
        pages.trim(held, length + 16)
    assert [n for n, page in enumerate(held.tables[WINDOW]) if page >= 0] == [94, 95, 96]
    assert pages.layout.pages_for(WINDOW, 10**6) == 8


def toy_engine(pages, **options):
    target = toys.pair()[0]
    size = dd.Engine(target, **options)._allocator.layout.page_bytes[TEXT]
    return dd.Engine(target, kv_cache_bytes=pages * size, **options)


def most_pages_while(engine, requests):
    most, done = 0, []
    for update in updates(engine, requests, max_rounds=2):
        most, done = max(most, engine._allocator.bytes_in_use), [*done, update]
    return most // engine._allocator.layout.page_bytes[TEXT], list(in_order(done))


def test_a_request_holds_only_its_own_pages_whatever_its_limit_or_its_neighbours():
    short = dd.Request([0], max_new_tokens=20)
    endless = dd.Request([20], max_new_tokens=1000, stop_ids=[25])
    long = dd.Request([3] * 600, max_new_tokens=20)
    engine = toy_engine(100, batch_size=8, prefix_cache_bytes=0)
    most, replies = most_pages_while(engine, [long, endless, *[short] * 6])
    assert most == -(-620 // 48) + 7
    assert [reply.token_ids[-1] for reply in replies] == [23, 25, *[20] * 6]


def test_samples_of_one_prompt_share_its_pages():
    samples = [dd.Request([3] * 490, max_new_tokens=20, sample=n) for n in range(8)]
    most, replies = most_pages_while(toy_engine(100, batch_size=8), samples)
    assert most <= 10 + 8 + 2  # The prefix cache may hold two last pages of its own.
    assert [reply.cached_tokens for reply in replies] == [0, *[489] * 7]


def test_what_does_not_fit_waits_and_what_never_could_is_refused_alone():
    short, long = (dd.Request([0], max_new_tokens=4), dd.Request([3] * 600, max_new_tokens=4))
    _, replies = most_pages_while(toy_engine(13, batch_size=8), [*[short] * 3, long, short])
    assert [reply.token_ids[-1] for reply in replies] == [4, 4, 4, 7, 4]
    _, replies = most_pages_while(toy_engine(12, batch_size=8), [short, long, short])
    assert [(reply.refused, len(reply.token_ids)) for reply in replies] == [(0, 4), (1, 0), (0, 4)]
    assert "does not fit in memory" in replies[1].error


def test_a_preempted_request_keeps_its_tokens_scores_and_features():
    settings = {"max_new_tokens": 20, "logprobs": 1, "prompt_logprobs": 1}
    requests = [dd.Request([n] * 40, **settings) for n in (1, 2)]
    tight, roomy = (
        most_pages_while(toy_engine(pages, batch_size=2, keep_features=[0]), requests)
        for pages in (3, 100)
    )
    assert (tight[0], roomy[0] > 3) == (3, True)
    for one, other in zip(tight[1], roomy[1], strict=True):
        assert (one.token_ids, one.rounds) == (other.token_ids, other.rounds)
        assert (one.logprobs, one.prompt_logprobs) == (other.logprobs, other.prompt_logprobs)
        np.testing.assert_array_equal(one.features, other.features)


def test_a_preempted_request_has_a_trace_of_each_round():
    requests = [dd.Request([n] * 40, max_new_tokens=20) for n in (1, 2)]
    for reply in most_pages_while(toy_engine(3, batch_size=2, trace=True), requests)[1]:
        assert [each.bonus_id for each in reply.trace] == reply.token_ids[1:]


def test_a_step_of_no_rounds_decodes_nothing():
    engine = toy_engine(3, trace=True)
    engine.submit(dd.Request([1], max_new_tokens=20))
    assert [update.token_ids for _ in range(3) for update in engine.step(0)] == [[2]]


def test_a_request_that_must_wait_for_pages_evicts_no_prefix():
    engine = toy_engine(20, batch_size=4)
    most_pages_while(engine, [dd.Request([3] * 400, max_new_tokens=2)])
    engine.submit(dd.Request([4] * 300, max_new_tokens=20))
    engine.step(1)
    engine.submit(dd.Request([3] * 400 + [5] * 250, max_new_tokens=2))
    replies = [update.reply for _ in range(20) for update in engine.step() if update.reply]
    assert [reply.cached_tokens for reply in replies] == [0, 399]


def test_short_prefixes_of_a_hybrid_have_states_however_long_its_context():
    target = cases.pair("qwen3.5-hybrid")[0]
    target = target.replace(config=dataclasses.replace(target.config, context_length=2**18))
    layout = dd.Engine(target, prefix_cache_bytes=10**7)._allocator.layout
    assert layout.pages[STATE] == 1 + 4


@pytest.mark.parametrize(
    ("size", "message"),
    [(-1, "cannot be -1"), (100, "hold no KV cache"), (2**60, "are free; lower it")],
)
def test_a_size_that_cannot_be_is_refused(size, message):
    with pytest.raises(dd.InputError, match=message):
        dd.Engine(toys.pair()[0], kv_cache_bytes=size)


@pytest.mark.parametrize(
    ("case", "drafter", "dtype"),
    [
        ("qwen2-sliding-target", None, "bfloat16"),
        pytest.param("qwen3", "stepwise/eagle3.1", "float32", marks=EXHAUSTIVE),
        pytest.param("qwen3", "qwen3-moe/target", "float32", marks=EXHAUSTIVE),
        pytest.param("glm5-indexer", "lookup", "float32", marks=EXHAUSTIVE),
    ],
)
def test_no_program_copies_the_pool(case, drafter, dtype, monkeypatch):
    target, own = cases.pair(case, dtype=dtype)
    if drafter:
        own = dd.load_drafter(cases.FIXTURES / drafter if "/" in drafter else drafter, target)
    temporary = []

    def compiled(*given, usual=executables.compiled):
        temporary.append(usual(*given).memory_analysis().temp_size_in_bytes)
        return usual(*given)

    monkeypatch.setattr(executables, "compiled", compiled)
    engine = dd.Engine(target, own, tree=dd.BestFirst(3), batch_size=2048, kv_cache_bytes=2**30)
    list(updates(engine, [dd.Request([1, 2, 3], max_new_tokens=4)]))
    pool = engine._runner._pool
    assert len(temporary) == 2
    copier = runner._page_copier(TEXT, target.dtype, target.mesh).lower(pool, 0, 1).compile()
    temporary.append(copier.memory_analysis().temp_size_in_bytes)
    assert max(temporary) < min(x.nbytes for x in jax.tree.leaves(pool.caches)) / 2


def test_a_users_matmul_may_give_bfloat16():
    @as_shape
    def mixed(draft, budget):
        tree = dd.BestFirst(budget)(draft)
        scores = tree.log_prob.astype("bfloat16")
        square = scores[:, None] - scores
        return tree.replace(valid=tree.valid & ((square @ square).sum() < np.inf))

    target, drafter = cases.pair("qwen2-sliding-target", dtype="bfloat16")
    [reply] = dd.generate(target, drafter, [[1, 2, 3]], tree=mixed(3), max_new_tokens=4)
    assert reply.budgets[0] == 3


@pytest.mark.parametrize(
    ("case", "drafter", "shards"),
    [
        ("qwen2-sliding-target", "own", 1),
        ("qwen3.5-hybrid", "lookup", 1),
        pytest.param("glm5-indexer", "own", 1, marks=EXHAUSTIVE),
        pytest.param("qwen2-sliding-target", "own", 2, marks=EXHAUSTIVE),
        pytest.param("qwen3", "stepwise/eagle3.1", 1, marks=EXHAUSTIVE),
        pytest.param("qwen3", "qwen3.5-hybrid/target", 2, marks=EXHAUSTIVE),
    ],
)
def test_churn_in_a_small_pool_gives_plain_decodings_tokens_and_frees_every_page(
    case, drafter, shards
):
    command = [sys.executable, "-m", "tests.decode.churn", case, drafter, str(shards)]
    subprocess.run(command, env=os.environ | {"XLA_FLAGS": ""}, check=True)
