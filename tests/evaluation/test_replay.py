"""Replay against live decoding, and the recording's file."""

import dataclasses
import functools
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest

import ddtree_jax as dd
from ddtree_jax.cli import main
from ddtree_jax.drafters.config import Metadata
from ddtree_jax.drafters.tree_choice import prepare_shape
from ddtree_jax.evaluation import Recording, Replay, record, sweep
from ddtree_jax.evaluation.recorded import timing, walks
from ddtree_jax.evaluation.recorded.likelihood import silent_network
from ddtree_jax.evaluation.recorded.recording import RecordedAnswer
from ddtree_jax.tree import NGram, NoiseAware, Oracle, as_shape, grow
from ddtree_jax.tree.fitted import Fitted
from ddtree_jax.tree.names import SHAPES, parse_shape
from ddtree_jax.tree.network import WIDTH
from ddtree_jax.tree.ngrams import Counts
from tests import cases
from tests.grammar import kit

pytestmark = pytest.mark.slow

CASE, BUDGET = "qwen2-sliding-target", 5
NAMES = ("best-first:depth=2,width=2,temperature=0.5", "shortlist", "chain", "widths:2x1", "beam:2")


@functools.cache
def pair(case):
    """A short block, since a tree's compilation grows with its depth."""
    target, drafter = cases.pair(case)
    return target, drafter.with_block_size(4).replace(metadata=Metadata(shortlist=(*range(4, 96),)))


def requests(case):
    """Greedy and sampled rows, which end at a limit, at a stop token and at their first token."""
    prompts, answer = cases.prompts(case), cases.expected(case)["rows"][1]["token_ids"]
    return [
        dd.Request(prompts[2], max_new_tokens=40),
        dd.Request(prompts[1], max_new_tokens=40, stop_ids=[answer[12]]),
        dd.Request(prompts[0], max_new_tokens=1),
        dd.Request(prompts[3], max_new_tokens=37, temperature=1.0, seed=5),
        dd.Request(prompts[2], max_new_tokens=30, temperature=0.6, seed=6),
    ]


@functools.cache
def replay(case=CASE):
    return Replay(*pair(case), record(*pair(case), requests(case), batch_size=1))


@functools.cache
def prefilled(case):
    return cases.prefill(*pair(case), dd.new_state(*pair(case), requests(case)))


def fitted():
    """Weights under which every feature counts, and differently in each model."""
    random, guess = np.random.default_rng(0), Fitted.guess().weights
    weights = {k: w + 0.3 * random.normal(size=w.shape).astype("f") for k, w in guess.items()}
    answers = [np.array(row["token_ids"]) for row in cases.expected(CASE)["rows"]]
    networks = {k: silent_network().replace(output=0.1 * random.normal(size=WIDTH)) for k in guess}
    return Fitted(weights, Counts.of([(ids, ids >= 0) for ids in answers], 4096), False, networks)


@as_shape
def last_slot_first(draft, budget):
    """Reads the logits themselves, and depends on how many slots it is given."""
    log_probs, tokens = jax.lax.top_k(jax.nn.log_softmax(draft.logits + draft.logits[-1] / 9), 2)
    return grow(draft.root, lambda d, _: (tokens[d], log_probs[d]), budget=budget, depth=budget)


def assert_equals_decoding(outcome, shape, case=CASE):
    target, drafter = pair(case)
    drafter, shape = prepare_shape(target, drafter, shape)
    live = jax.device_get(cases.run(target, drafter, prefilled(case), shape).sequences)
    for row, take in enumerate(replay(case).recording.takes):
        count = live.round_count[row]
        assert take.token_ids == live.answer(row)
        assert outcome.rounds[row] == live.rounds[row, :count].tolist()
        assert outcome.predicted[row] == pytest.approx(live.predicted[row, :count], abs=1e-3)
    assert outcome.tau > 1.2


def every_shape():
    return [*map(parse_shape, NAMES), NGram(fitted=fitted()), NoiseAware(fitted=fitted())]


def test_no_shape_is_left_out_below():
    assert {shape.kind for shape in every_shape()} | {"oracle"} == set(SHAPES)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(s, marks=[pytest.mark.exhaustive] * (s.kind in ("widths", "beam", "ngram")))
        for s in every_shape()
    ],
    ids=lambda shape: shape.kind,
)
def test_replay_gives_the_rounds_of_decoding(shape):
    """The replayed tree is a prefix of a larger one, and the decoded tree is not."""
    budget = 2 if shape.full_size(3) else BUDGET
    assert_equals_decoding(replay().sweep([shape], [budget, 9])[0], shape.replace(budget=budget))


def test_replay_gives_the_rounds_of_a_users_shape():
    assert not last_slot_first.nested
    assert_equals_decoding(replay()(last_slot_first(2)), last_slot_first(2))


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["dflash2", "qwen3.5-hybrid"])
def test_replay_of_a_selector_and_of_recurrent_layers(case):
    shape = NoiseAware(BUDGET) if case == "dflash2" else dd.BestFirst(BUDGET)
    assert_equals_decoding(replay(case)(shape), shape, case)


@as_shape
def reversed_padding(draft, budget):
    """Best-first, with padding in front, and its leaves hidden where the drafter is in doubt."""
    tree = dd.BestFirst(budget - 1)(draft)
    tree = tree.replace(valid=tree.valid & (tree.log_prob > -2.5)).padded(
        budget + 1, tree.max_depth
    )
    order = jnp.array([0, budget, *range(1, budget)])
    moved = jax.tree.map(lambda x: x[order], tree)
    return moved.replace(parent=moved.parent + (moved.parent > 0))


@pytest.mark.parametrize(
    ("shape", "policy", "rows"),
    [
        (reversed_padding(), dd.Sized(0.1, BUDGET), 1),
        (dd.BestFirst(), dd.Sized(0.05, BUDGET), 2),
        pytest.param(
            NGram(fitted=fitted()), dd.Sized(0.2, BUDGET), 1, marks=pytest.mark.exhaustive
        ),
    ],
    ids=["a user's shape", "a batch", "growth that stops early"],
)
def test_replay_gives_the_rounds_of_an_engine_that_sizes_its_trees(shape, policy, rows):
    [outcome] = replay().sweep([shape], [policy], rows)
    replies = dd.generate(*pair(CASE), requests(CASE), tree=shape, policy=policy, batch_size=rows)
    assert outcome.rounds == [reply.rounds for reply in replies]
    assert outcome.budgets == [reply.budgets for reply in replies]
    assert len(set(itertools.chain(*outcome.budgets))) > 2


def test_a_shared_budget_is_kept_to_and_goes_to_the_rows_that_can_use_it():
    fixed, shared = replay().sweep([dd.BestFirst()], [2, dd.Sized(0, BUDGET, shared=2)], 4)
    rounds = list(itertools.zip_longest(*shared.budgets, fillvalue=0))
    assert max(map(sum, rounds[:5])) == 4 * 2
    assert max(map(max, rounds)) > 2 == fixed.nodes
    assert shared.tau > fixed.tau


def test_no_shape_beats_the_oracle_and_a_narrow_one_is_no_mere_count_of_nodes():
    budgets = [2, 9]
    bounds = {x.budget: x for x in replay().sweep([Oracle()], budgets)}
    for outcome in replay().sweep(every_shape()[:3] + every_shape()[-2:], budgets):
        if bound := bounds.get(outcome.budget):
            pairs = zip(outcome.rounds, bound.rounds, strict=True)
            assert all(len(ours) >= len(least) for ours, least in pairs), outcome
    assert replay()(Oracle(9, width=1)).tau < bounds[9].tau < 10


def test_the_oracle_stops_short_where_that_saves_a_round():
    reach = np.array([2, 5, 1, 1, 1, 1])
    path = np.tile(np.arange(5), (6, 1))
    [walk] = walks.in_fewest_rounds([walks.Anchored(None, None, path, reach)], [6], 5)
    assert walk.lengths == [1, 5]


@pytest.mark.parametrize(("free", "alternates"), [([8, 8, 8], True), ([8, 3, 8, 3], False)])
def test_settings_are_timed_in_turns_as_far_as_memory_allows(monkeypatch, free, alternates):
    turns = []

    class Engine:
        """Every step is 8 rounds, and a round takes a second for each token."""

        unfinished, decode_seconds, compile_seconds = 2, 0, 0

        def __init__(self, target, drafter, policy=None, **_):
            self.budget = policy.budget if policy else 0
            self.round_seconds = self.budget + 1

        def step(self, _):
            turns.append(self.budget)
            self.decode_seconds += 8 * self.round_seconds

    monkeypatch.setattr(timing, "Engine", Engine)
    readings = iter(free)
    monkeypatch.setattr(timing, "free_bytes", lambda _: next(readings))
    target, drafter = pair(CASE)
    methods = [(drafter, dd.BestFirst(), budget) for budget in (1, 2)]
    assert timing.time_rounds(target, [], methods, 1, "auto") == (1, [2, 3])
    runs = [budget for budget, _ in itertools.groupby(filter(None, turns))]
    assert (len(runs) > 2) == alternates


def test_one_call_sweeps_data_sets_temperatures_and_drafters(tmp_path):
    target, drafter = pair(CASE)
    drafters = {"own": drafter, "other": drafter.replace(metadata=Metadata(window=2))}
    datasets = {"a|b": cases.prompts(CASE)[:2], "c": cases.prompts(CASE)[2:4]}
    options = {"max_new_tokens": 30, "record_batch_size": 1, "recordings": tmp_path}
    budgets = [BUDGET, 9, dd.Sized(0.05, BUDGET)]
    result = sweep(target, drafters, datasets, [dd.BestFirst()], budgets, [0, 1], **options)
    rows = result.to_pandas().set_index(["dataset", "temperature", "drafter"]).sort_index()
    assert (len(rows), len(list(tmp_path.glob("*.recording")))) == (2 * 2 * 2 * 3, 4)

    alone = record(
        target, drafters["other"], datasets["c"], temperature=1, max_new_tokens=30, batch_size=1
    )
    wanted = Replay(target, drafters["other"], alone).sweep([dd.BestFirst()], budgets)
    other, own = rows.loc["c", 1, "other"], rows.loc["c", 1, "own"]
    assert other.tau.tolist() == [outcome.tau for outcome in wanted]
    assert other.nodes.tolist() == [outcome.nodes for outcome in wanted]
    assert other.drafter_gain.tolist() == pytest.approx(other.tau.values / own.tau.values)
    assert (other.drafter_gain_low <= other.drafter_gain_high).all()
    assert r"| a\|b " in str(result)

    (stored := tmp_path / "sweep.json").write_text(json.dumps(result.as_json()))
    assert main(["figures", str(stored), "--output", str(tmp_path), "--formats", "csv", "md"]) == 0
    written = pandas.read_csv(tmp_path / "ablate.csv")["tau over the first drafter high"]
    assert written.tolist() == pytest.approx(
        result.to_pandas().drafter_gain_high.tolist(), nan_ok=True
    )
    first, *others = result.plot().axes
    assert [axes.get_ylim() for axes in others] == [first.get_ylim()] * 3
    assert first.lines[1].get_xdata() == [result.settings[2].outcome.nodes]


def test_an_impossible_tree_is_refused_in_replay_too():
    @as_shape
    def rootless(draft, budget):
        return dd.Chain(budget)(draft).replace(depth=jnp.ones(budget + 1, int))

    with pytest.raises(dd.InputError, match="rootless returned an impossible tree: node 0"):
        replay()(rootless(1))


def test_a_recording_is_kept_extended_and_never_replaced(tmp_path):
    path, whole = tmp_path / "recording", replay().recording
    options = {"path": path, "batch_size": 1}
    record(*pair(CASE), requests(CASE)[:2], **options)
    record(*pair(CASE), requests(CASE), **options)
    assert len(record(*pair(CASE), requests(CASE)[:1], **options).takes) == 1
    for ours, wanted in zip(Recording.load(path).takes, whole.takes, strict=True):
        np.testing.assert_allclose(ours.hidden, wanted.hidden, atol=1e-5)
        assert ours._replace(hidden=0) == wanted._replace(hidden=0)
    with pytest.raises(dd.InputError, match=r"answer 1 .* another seed"):
        record(*pair(CASE), [dataclasses.replace(requests(CASE)[0], seed=1)], **options)
    with pytest.raises(dd.InputError, match="exists already"):
        whole.save(path)


def test_a_recording_is_extended_although_its_template_writes_the_time(tmp_path):
    target, drafter = pair(CASE)
    target = target.replace(
        tokenizer=kit.tokenizer("{{ strftime_now('%f') }}{{ messages[0].content }}")
    )
    options = {"path": tmp_path / "r", "max_new_tokens": 2, "batch_size": 1}
    [first] = record(target, drafter, ["a"], **options).takes
    takes = record(target, drafter, ["a", "a"], **options).takes
    assert [take.prompt_ids for take in takes] == [first.prompt_ids] * 2


def test_a_recording_keeps_bfloat16(tmp_path):
    hidden = np.arange(6).reshape(1, 2, 3).astype(jnp.bfloat16)
    Recording((RecordedAnswer([1], [2, 3], hidden),)).save(tmp_path / "r")
    np.testing.assert_array_equal(
        Recording.load(tmp_path / "r").takes[0].hidden, hidden, strict=True
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x[:-100], "is damaged"),
        (lambda x: b"", "is damaged"),
        (lambda x: x[:-5] + bytes([x[-5] ^ 1]) + x[-4:], "checksum"),
        (lambda x: x.replace(b'seed\\": 5', b'seed\\": 7'), "checksum"),
        (lambda x: x.replace(b'recording":"2"', b'recording":"3"'), "format 3"),
        (lambda x: x.replace(b"ddtree_recording", b"something__other"), "is not a recording"),
    ],
)
def test_a_damaged_recording_is_refused(damage, message, tmp_path):
    replay().recording.save(tmp_path / "r")
    (tmp_path / "r").write_bytes(damage((tmp_path / "r").read_bytes()))
    with pytest.raises(dd.InputError, match=message):
        Recording.load(tmp_path / "r")


def test_a_recording_of_other_models_is_refused():
    (target, drafter), recording = pair(CASE), replay().recording

    def nudged(model):
        return model.replace(norm=model.norm.replace(weight=model.norm.weight.at[7].mul(1.1)))

    masked = drafter.replace(config=dataclasses.replace(drafter.config, mask_id=3))
    for models, part in (
        ((nudged(target), drafter), "target"),
        ((target, nudged(drafter)), "drafter"),
        ((target, masked), "drafter"),
    ):
        with pytest.raises(dd.InputError, match=f"made with another {part}"):
            Replay(*models, recording)


def test_what_cannot_be_replayed_is_refused():
    with pytest.raises(dd.InputError, match="accept threshold"):
        record(*pair(CASE), [[1]], temperature=1.0, accept_threshold_acc=0.5)
    with pytest.raises(dd.InputError, match="has no budget"):
        replay()(dd.BestFirst())
