"""Reusing a prefix changes no token."""

import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.decode.pool import PageKind
from ddtree_jax.engine.generation import updates
from ddtree_jax.engine.pages import PageAllocator, PoolLayout
from ddtree_jax.engine.prefix_cache import Grant, PrefixCache
from tests import cases, toys

pytestmark = pytest.mark.slow

SYSTEM = np.random.default_rng(0).integers(1, 90, 70).tolist()


def replies_of(engine, *prompts, **settings):
    first = engine.submit(dd.Request(prompts[0], **settings))
    rest = [dd.Request(prompt, sample=n, **settings) for n, prompt in enumerate(prompts[1:], 1)]
    done = {update.ticket: update.reply for update in updates(engine, rest) if update.reply}
    return [done[first + n] for n in range(len(prompts))]


def conversations(target, drafter, **options):
    """Three samples of one prompt, another question, and a second turn."""
    engine = dd.Engine(target, drafter, tree=dd.BestFirst(5), batch_size=2, **options)
    settings = {"temperature": 0.7, "max_new_tokens": 12, "stop_ids": (), "logprobs": 0}
    samples = replies_of(engine, *[[*SYSTEM, 3, 4, 5]] * 3, **settings)
    later = [*samples[2].prompt_ids, *samples[2].token_ids, 6]
    return samples + [replies_of(engine, p, **settings)[0] for p in (later, [*SYSTEM, 7, 8])]


def pairs(case, drafter, cached, mesh=(1, 1), marks=pytest.mark.exhaustive):
    return pytest.param(case, drafter, mesh, cached, marks=marks, id=f"{case}-{drafter}-{mesh}")


ANY_LENGTH, AT_A_CHUNK = [0, 72, 72, 84, 69], [0, 64, 64, 84, 64]


@pytest.mark.parametrize(
    ("case", "drafter", "mesh", "cached"),
    [
        pairs("qwen3", None, ANY_LENGTH),
        pairs("qwen2-sliding-target", None, ANY_LENGTH, marks=()),
        # In CI, the churn of test_pages.py reuses prefixes with recurrent layers and `lookup`.
        pairs("qwen3.5-hybrid", None, AT_A_CHUNK),
        # The second sample runs in the other part of the mesh, which has pages of its own.
        pairs("qwen3", None, [0, 0, 72, 84, 69], mesh=(2, 2)),
        pairs("qwen3", "lookup", ANY_LENGTH),
        pairs("qwen3", "stepwise/eagle3.1", ANY_LENGTH),
        pairs("qwen3", "qwen3-moe/target", ANY_LENGTH),
        pairs("qwen3", "qwen3.5-hybrid/target", AT_A_CHUNK),
        pairs("glm5-indexer", None, ANY_LENGTH),
    ],
)
def test_a_reused_prefix_gives_the_same_tokens_and_drafts(case, drafter, mesh, cached):
    target, own = cases.pair(case, mesh)
    if drafter:
        own = dd.load_drafter(cases.FIXTURES / drafter if "/" in drafter else drafter, target)
    reused, afresh = conversations(target, own), conversations(target, own, prefix_cache_bytes=0)
    assert [reply.cached_tokens for reply in reused + afresh] == cached + [0] * 5
    for one, other in zip(reused, afresh, strict=True):
        assert (one.token_ids, one.rounds) == (other.token_ids, other.rounds)
        assert one.predicted == pytest.approx(other.predicted, abs=1e-3)
        scores = ([each.logprob for each in reply.logprobs] for reply in (one, other))
        np.testing.assert_allclose(*scores, atol=1e-3)


def test_features_come_with_a_reused_prefix_and_prompt_logprobs_read_it_again():
    engine, prompt = dd.Engine(toys.pair()[0], keep_features=[0]), list(range(20))
    first, second = replies_of(engine, prompt, prompt, max_new_tokens=2)
    [scored] = replies_of(engine, prompt, max_new_tokens=2, prompt_logprobs=0)
    assert (second.cached_tokens, scored.cached_tokens) == (19, 0)
    np.testing.assert_array_equal(first.features, second.features)


def test_a_prefix_serves_only_its_own_salt_and_no_other_replaces_it():
    engine, prompt = dd.Engine(toys.pair()[0]), list(range(20))
    salts = ("a", "b", None, "a")
    replies = [replies_of(engine, prompt, max_new_tokens=2, cache_salt=x)[0] for x in salts]
    assert [reply.cached_tokens for reply in replies] == [0, 0, 0, 19]


def prefix_cache(*kinds, most=3, limit=1000):
    """A cache over pages of ten tokens and one byte, and a function that adds a text to it."""
    sizes = dict.fromkeys([PageKind(), *kinds], 1)
    pages = PageAllocator(PoolLayout(10, sizes, dict.fromkeys(sizes, 100), 1, 1000))
    cache = PrefixCache(pages, most, limit)

    def add(tokens, salt=None):
        pages.claim(held := pages.empty(0), 0, len(tokens))
        pages.trim(held, len(tokens) - 1)
        cache.add(tokens, held, salt)
        pages.free(held)

    return cache, add


def text(number, length=20):
    return np.arange(length) + number


def test_the_cache_is_bounded_and_drops_what_was_used_longest_ago():
    cache, add = prefix_cache(limit=7)

    def lengths(count):
        return [cache.match(text(n, 40), None, None, [0]).length for n in range(count)]

    for number in range(3):
        add(text(number))
    cache.mark_used(cache.match(text(0), None, None, [0]).prefix)
    add(text(3))
    add(text(3, 30))  # which covers the one before
    assert lengths(4) == [19, 0, 19, 29]
    add(text(4, 40))
    assert lengths(5) == [0, 0, 0, 29, 39]


@pytest.mark.parametrize(
    ("kind", "usable"),
    [
        (PageKind(), [12, 134, 135, 198, 199]),
        (PageKind(span=70), [0, 0, 135, 198, 199]),
        (PageKind(is_row=True), [0, 0, 0, 0, 199]),
    ],
)
def test_a_grant_opens_so_many_tokens_as_every_cache_can_go_back_to(kind, usable):
    cache, add = prefix_cache(kind)
    add(text(0, 200), "a")
    grants = [*(Grant("a", n) for n in (12, 134, 135, 198, 300)), Grant("b", 300), None]
    assert [cache.match(text(0, 300), "own", x, [0]).length for x in grants] == [*usable, 0, 0]


def test_running_answers_go_on_while_long_prompts_are_read():
    engine = dd.Engine(toys.pair()[0], batch_size=2)
    engine.submit(dd.Request([0], max_new_tokens=300))
    engine.step()
    engine.submit(dd.Request([3] * 700, max_new_tokens=1))
    assert [[update.ticket for update in engine.step()] for _ in range(3)] == [[0], [0], [1, 0]]
