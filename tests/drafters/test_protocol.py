"""Path scorers and drafters with no model get the shapes, replay and grammars of a DFlash."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import ddtree_jax as dd
from ddtree_jax.drafters import Drafter, DrafterConfig
from ddtree_jax.evaluation import Recording, Replay, diagnose, record
from ddtree_jax.grammar import Regex
from ddtree_jax.training import Objective, TrainState, new_drafter
from ddtree_jax.tree import NoiseAware, Oracle
from tests import cases, toys
from tests.drafters import kinds
from tests.training.test_step import generated, packed, step

pytestmark = pytest.mark.slow

CASE = "sliding-drafter"


@functools.cache
def markov():
    target, optimiser = cases.pair(CASE)[0], optax.adam(3e-2)
    state = TrainState.create(new_drafter(target, kind=kinds.Markov, block_size=3), optimiser)
    for _ in range(60):
        state, _ = step(target, state, packed([generated(1)]), optimiser, Objective())
    return target, state.drafter


@functools.cache
def lookup():
    target = cases.pair(CASE)[0]
    return target, new_drafter(target, kind=kinds.Lookup, feature_layers=[], block_size=4)


def test_a_path_scorers_tree_holds_the_best_paths_by_its_training_scores():
    target, drafter = markov()
    state = cases.prefill(target, drafter, dd.new_state(target, drafter, cases.prompts(CASE)[:2]))
    drafts = cases.draft(target, drafter, state)
    trees = jax.jit(dd.build)(dd.BestFirst(9), drafts)
    for row in range(2):
        hidden = np.asarray(drafts.selector.states)[row, :, None] + np.asarray(drafter.table)
        first, second = np.asarray(jax.nn.log_softmax(drafter.head(target)(hidden)))
        first = first[drafts.root[row]]
        every = np.sort([0, *first, *(first[:, None] + second).ravel()])[::-1]
        np.testing.assert_allclose(trees.log_prob[row], every[:10], atol=1e-4)


@pytest.mark.parametrize(
    ("pair", "shape"),
    [(markov, NoiseAware(5)), pytest.param(lookup, dd.BestFirst(5), marks=pytest.mark.exhaustive)],
    ids=["markov", "lookup"],
)
def test_the_tokens_are_plain_decodings_and_replay_gives_the_rounds(pair, shape, tmp_path):
    (target, trained), prompt = pair(), cases.prompts(CASE)[1]
    dd.save_drafter(trained, tmp_path)
    drafter = dd.load_drafter(tmp_path, target, kind=type(trained))
    requests = [dd.Request(prompt, max_new_tokens=40, temperature=t) for t in (0, 0.5)]
    replies = dd.generate(target, drafter, requests, tree=shape, batch_size=2)
    record(target, drafter, requests, path=tmp_path / "recording", batch_size=2)
    replay = Replay(target, drafter, Recording.load(tmp_path / "recording"))
    assert [r.token_ids for r in replies] == [take.token_ids for take in replay.recording.takes]
    assert [r.rounds for r in replies] == replay(shape).rounds
    assert replay(Oracle(3)).tau > 1.1 < replies[0].acceptance_length


def test_a_drafter_with_no_logits_decodes_under_a_grammar():
    target = toys.pair()[0]
    drafter = new_drafter(target, kind=kinds.Lookup, feature_layers=[], block_size=4)
    request = dd.Request([*range(26), 0], constraint=Regex("[a-f]{5}z[a-z]{6}"))
    [fast], [plain] = (
        dd.generate(target, d, [request], tree=dd.BestFirst(4)) for d in (drafter, None)
    )
    assert (fast.text, max(fast.rounds) > 3) == (plain.text, True)


def test_diagnose_names_a_drafter_that_reads_the_answer():
    target, prompts = cases.pair(CASE)[0], cases.prompts(CASE)[:2]
    peeking = diagnose(target, new_drafter(target, kind=kinds.Peeking, block_size=3), prompts)
    assert (peeking.healthy, "reads its cache" in str(peeking)) == (False, True)


def test_names_that_would_be_lost_are_refused():
    with pytest.raises(dd.InputError, match="would hide a method"):
        type("Mine", (Drafter,), {"__annotations__": {"head": jax.Array}})
    config = dataclasses.make_dataclass(
        "Config", [("dtype", str, "float16")], bases=(DrafterConfig,), frozen=True, kw_only=True
    )
    with pytest.raises(dd.InputError, match="cannot have a field dtype"):
        new_drafter(toys.pair()[0], kind=type("Mine", (kinds.Peeking,), {"Config": config}))


def test_settings_come_back_from_the_config_as_they_were(tmp_path):
    fields = [("bare", tuple, (1, "a")), ("pair", tuple[int, float], (1, 0.5))]
    fields += [("made", list[int], dataclasses.field(default_factory=lambda: [3]))]
    config = dataclasses.make_dataclass(
        "Config", fields, bases=(DrafterConfig,), frozen=True, kw_only=True
    )
    target, kind = toys.pair()[0], type("Mine", (kinds.Peeking,), {"Config": config})
    drafter = new_drafter(target, kind=kind, pair=[2, 0.25])
    dd.save_drafter(drafter, tmp_path)
    again = dd.load_drafter(tmp_path, target, kind=kind).config
    assert (again, again.pair, again.made) == (drafter.config, (2, 0.25), (3,))


@pytest.mark.parametrize(
    ("kind", "message"),
    [(kinds.Flat, "returned states of shape"), (kinds.Bare, "bare array")],
)
def test_a_mistake_in_a_kind_is_named(kind, message):
    target = toys.pair()[0]
    with pytest.raises(dd.InputError, match=message):
        dd.generate(target, new_drafter(target, kind=kind), [[0]], tree=dd.Chain())
