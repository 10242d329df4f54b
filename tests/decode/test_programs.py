"""How many programs an engine compiles, and when."""

import dataclasses
import gc
import logging
from pathlib import Path

import jax
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.decode import executables
from ddtree_jax.decode.sampling import Stages
from ddtree_jax.engine.batches import stages_of
from ddtree_jax.engine.buckets import Buckets
from ddtree_jax.engine.generation import updates
from ddtree_jax.grammar import Regex
from tests import toys

pytestmark = pytest.mark.slow

CHOICES = {"temperature": (0, 1), "top_k": (0, 5, 50, 99), "top_p": (1, 0.5), "min_p": (0, 0.1)}
CHOICES |= {"presence_penalty": (0, 1), "logit_bias": (None, {3: 2.0}), "logprobs": (None, 1)}
CHOICES |= {"prompt_logprobs": (None, None, 0), "max_new_tokens": (1, 9, 30)}


def any_requests(count):
    random = np.random.default_rng(0)
    return [
        dd.Request(
            random.integers(0, 3, random.choice([1, 20, 60, 700], p=[0.5, 0.2, 0.2, 0.1])).tolist(),
            **{key: x[random.integers(len(x))] for key, x in CHOICES.items()},
        )
        for _ in range(count)
    ]


def test_any_requests_lead_through_at_most_three_sets_of_stages():
    needed = [stages_of([request]) for request in any_requests(500)]
    seen = [Stages()]
    for stages in needed:
        seen.append(seen[-1].joined(stages))
        assert all(has >= wants for has, wants in zip(seen[-1], stages, strict=True))
    assert len(set(needed)) > 100 > 3 >= len(set(seen))


@pytest.mark.parametrize("rows", [1, 3, 32, 100, 4096])
def test_a_server_has_few_programs_at_any_batch_size(rows):
    buckets = Buckets.up_to(rows).thinned()
    assert all((sizes[0], sizes[-1]) == (1, rows) for sizes in buckets)
    # Two prefills, a copy for each of three kinds of page, and a read of log-probabilities.
    assert len(buckets.drafted) + len(buckets.plain) + 3 * len(buckets.guided) + 6 <= 24


def test_after_its_warm_up_an_engine_compiles_nothing_and_gives_the_same_tokens(caplog):
    target, drafter = toys.pair(np.random.default_rng(0).normal(size=(32, 32)))
    policy = dd.BatchThreshold(1, dd.Adaptive())
    engine = dd.Engine(target, drafter, policy=policy, batch_size=2)
    engine.warm_up()
    requests = any_requests(24)
    requests[::5] = [dataclasses.replace(r, constraint=Regex("[a-f]+")) for r in requests[::5]]
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        found = {u.ticket: u.reply for u in updates(engine, requests + requests[:2]) if u.reply}
    assert not caplog.records
    assert not any(reply.error for reply in found.values())
    for ticket, request in list(enumerate(requests))[:3]:  # each with just its own stages
        [alone] = dd.generate(target, None, [request])
        assert found[ticket].token_ids == alone.token_ids


def test_on_an_accelerator_nothing_compiles_once_an_answer_has_begun():
    target, drafter = toys.pair()
    target = target.replace(backend=dataclasses.replace(target.backend, compiles_ahead=True))
    # The batch drains, and drafts only once it is down to one row.
    engine = dd.Engine(target, drafter, policy=dd.BatchThreshold(1, dd.Adaptive()), batch_size=2)
    requests = [dd.Request([0], max_new_tokens=limit) for limit in (3, 12)]
    seconds = {engine.compile_seconds for _ in updates(engine, requests, max_rounds=2)}
    assert len(seconds) == 1


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.exhaustive
def test_a_program_that_is_dropped_gives_back_its_memory_mappings():
    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    def decode(budget):
        dd.generate(*toys.pair(), [[0]], tree=dd.BestFirst(budget), max_new_tokens=3)

    executables._compiled.cache_clear()
    before = mappings()
    decode(2)
    held = mappings()
    executables._compiled.cache_clear()
    assert mappings() - before < (held - before) / 2
