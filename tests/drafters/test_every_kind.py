"""One suite for every kind of drafter, on a hybrid target: the output is plain decoding's."""

import functools

import jax
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.evaluation import Recording, Replay, record
from ddtree_jax.grammar import Regex
from ddtree_jax.training import new_drafter
from ddtree_jax.tree import Beam, NoiseAware, Widths
from tests import cases
from tests.drafters import stepwise
from tests.grammar import kit

pytestmark = pytest.mark.slow

CASE = "qwen3.5-hybrid"
# Wide, so that even a drafter of random weights has some of its nodes accepted.
SHAPE = dd.BestFirst(24)
TRAINED = ("dflash", "dflash2", "dspark", "domino", "eagle3")


def each_kind(quick):
    return pytest.mark.parametrize(
        "kind",
        [
            pytest.param(kind, marks=() if kind in quick else pytest.mark.exhaustive)
            for kind in ("lookup", "language-model", "mtp", *TRAINED)
        ],
    )


@functools.cache
def target(**options):
    loaded = dd.load_target(stepwise.hybrid_with_a_head(), **{"dtype": "float32"} | options)
    return loaded.replace(tokenizer=kit.tokenizer(small=True), stop_ids=(kit.STOP,))


def _not_zero(weight):
    """A new drafter's correction for the path is zeros, which would hide it."""
    noise = np.random.default_rng(0).normal(0, 0.2, weight.shape).astype(weight.dtype)
    return weight if weight.any() else weight + noise


@functools.cache
def drafter(kind, **options):
    if kind in TRAINED:
        new = new_drafter(target(**options), kind=kind, layers=1, block_size=4)
        return jax.tree.map(_not_zero, new)
    name = cases.FIXTURES / "qwen2-sliding-target/target" if kind == "language-model" else kind
    return dd.load_drafter(name, target(**options)).with_block_size(4)


def requests():
    return [
        dd.Request(prompt, max_new_tokens=limit, temperature=temperature, seed=3, stop_ids=())
        for prompt, limit, temperature in zip(
            cases.prompts(CASE), (40, 9, 1, 30, 25), (0, 0.8, 0, 1, 0.5), strict=False
        )
    ]


@functools.cache
def plain(**options):
    return [r.token_ids for r in dd.generate(target(**options), None, requests(), batch_size=2)]


@functools.cache
def live(kind):
    return dd.generate(target(), drafter(kind), requests(), tree=SHAPE, batch_size=2)


@each_kind(quick=["mtp"])
def test_a_batch_that_churns_gives_plain_decodings_tokens_greedy_and_sampled(kind):
    assert [reply.token_ids for reply in live(kind)] == plain()
    assert max(max(reply.rounds, default=0) for reply in live(kind)) > 1


@each_kind(quick=[])
def test_replay_gives_the_live_rounds(kind, tmp_path):
    record(target(), drafter(kind), requests(), path=tmp_path / "recording", batch_size=2)
    outcome = Replay(target(), drafter(kind), Recording.load(tmp_path / "recording"))(SHAPE)
    assert outcome.rounds == [reply.rounds for reply in live(kind)]
    for replayed, reply in zip(outcome.predicted, live(kind), strict=True):
        assert replayed == pytest.approx(reply.predicted, abs=1e-3)


@functools.cache
def constrained(kind):
    request = dd.Request([5, 9, 7], constraint=Regex('[a-f]{6}":true,[a-z]{6}'), temperature=0.7)
    [reply] = dd.generate(target(), kind and drafter(kind), [request], tree=dd.BestFirst(8))
    return reply


@each_kind(quick=[])
def test_a_grammar_gives_plain_decodings_text(kind):
    assert constrained(kind).text == constrained(None).text
    assert max(constrained(kind).rounds) > 2


@each_kind(quick=[])
def test_other_shapes_and_small_budgets_replay_as_they_run(kind):
    some = requests()[:2]
    replay = Replay(target(), drafter(kind), record(target(), drafter(kind), some, batch_size=2))
    for shape in (dd.Chain(), dd.BestFirst(2), NoiseAware(9), Widths(), Beam(9)):
        replies = dd.generate(target(), drafter(kind), some, tree=shape, batch_size=2)
        assert [reply.token_ids for reply in replies] == plain()[:2]
        assert [reply.rounds for reply in replies] == replay(shape).rounds


@each_kind(quick=[])
@pytest.mark.parametrize("options", [{"mesh": (2, 2)}, {"weights": "int8"}], ids=str)
def test_a_mesh_and_the_kernels_serve_it(kind, options):
    models = target(**options), drafter(kind, **options)
    replies = dd.generate(*models, requests(), tree=SHAPE, batch_size=2)
    assert [reply.token_ids for reply in replies] == plain(**options)
    assert max(max(reply.rounds, default=0) for reply in replies) > 1
