import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ddtree_jax as dd
from ddtree_jax.training import Decayed, Document, Objective, TrainState, pack_rows
from ddtree_jax.training.run.acceptance import held_out_rounds
from ddtree_jax.training.step import (
    at_slots,
    drafter_inputs,
    label_slots,
    score_batch,
    with_features,
)
from tests import cases

CASE, LENGTH, ANCHORS = "sliding-drafter", 64, 40
DISTIL = Objective(Decayed(distil=True))
SGD = optax.sgd(1.0)

step = jax.jit(dd.train_step, static_argnums=(3, 4))
featured = jax.jit(with_features)
score = jax.jit(lambda *inputs: score_batch(*inputs)[:5], static_argnums=3)


@jax.jit
def blocks(target, drafter, batch):
    return drafter.states(*drafter_inputs(target, drafter, batch, "float32"))


def document(prompt, answer):
    return Document(
        np.array([*prompt, *answer]), np.arange(len(prompt) + len(answer)) >= len(prompt)
    )


def generated(index, count=40, case=CASE):
    answer = cases.expected(case)["rows"][index]["token_ids"][:count]
    return document(cases.prompts(case)[index], answer)


def packed(*rows):
    return pack_rows(rows, LENGTH, ANCHORS, np.random.default_rng(0))


def assert_close(left, right):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), left, right)


def test_labels_are_the_tokens_after_the_anchor_and_end_with_the_answer():
    batch = packed([document([10, 11, 12], range(13, 20)), document([], [1, 2, 3])])
    slots, valid = label_slots(batch, 3)
    labels = np.where(valid, at_slots(batch.tokens, slots), -1)[0]
    assert batch.anchors[0, :9].tolist() == [3, 4, 5, 6, 7, 8, 10, 11, -1]
    assert labels[[0, 4, 5, 6, 8]].tolist() == [
        [14, 15, 16],
        [18, 19, -1],
        [19, -1, -1],
        [2, 3, -1],
        [-1, -1, -1],
    ]


def test_a_block_sees_no_feature_from_its_anchor_on_and_no_other_block():
    models = cases.pair(CASE)
    batch = featured(*models, packed([document(range(5), range(5, 12))]))
    features, tokens = np.array(batch.features), np.array(batch.tokens)
    features[:, 5:], tokens[:, 6:] = np.random.default_rng(0).normal(size=features[:, 5:].shape), 77
    before, after = (
        blocks(*models, batch),
        blocks(*models, batch._replace(features=features, tokens=tokens)),
    )
    assert batch.anchors[0, :2].tolist() == [5, 6]
    np.testing.assert_array_equal(before[0, 0], after[0, 0])
    assert np.abs(before[0, 1] - after[0, 1]).max() > 0.1


@pytest.mark.parametrize("case", [CASE, pytest.param("dflash2", marks=pytest.mark.slow)])
def test_training_gives_the_logits_and_the_rounds_of_decoding(case):
    (target, drafter), batch = cases.pair(case), packed([generated(2, case=case)])
    batch = featured(target, drafter, batch)
    logits = drafter.head(target)(blocks(target, drafter, batch)[:, 0])
    assert_close(logits[0], cases.arrays(case)["draft_logits"])
    shapes = {"chain": dd.Chain()} | ({"tree:12": dd.BestFirst(12)} if case == CASE else {})
    rounds = cases.expected(case)["rows"][2]["rounds"]
    found = held_out_rounds(target, drafter, [batch], shapes.values())
    assert [each.rounds for each in found] == [[rounds[name]] for name in shapes]


@pytest.mark.parametrize("case", [CASE, pytest.param("qwen3.5-hybrid", marks=pytest.mark.slow)])
def test_a_packed_document_scores_as_it_does_alone(case):
    models, second = cases.pair(case), generated(1, 20, case)
    alone = score(*models, packed([second]), DISTIL)
    together = score(*models, packed([generated(0, 11, case), second]), DISTIL)
    assert alone[-1][0, :19].any(-1).all()
    assert_close(
        *(
            jax.tree.map(lambda x, at=at: 1.0 * x[0, at : at + 19], s)
            for s, at in ((alone, 0), (together, 10))
        )
    )


@functools.cache
def first_state():
    return TrainState.create(cases.pair(CASE)[1], SGD)


def test_rows_with_no_answer_and_rows_of_padding_add_nothing():
    target, normal = cases.pair(CASE)[0], [generated(1, 20)]
    mixed = step(target, first_state(), packed(normal, [document(range(9), [])], []), SGD, DISTIL)
    thrice = step(target, first_state(), packed(normal, normal, normal), SGD, DISTIL)
    assert mixed[1].finite
    assert mixed[1].gradient_norm > 0.1
    assert_close((mixed[0], mixed[1].loss), (thrice[0], thrice[1].loss))

    state, metrics = step(target, first_state(), packed([], [], []), SGD, DISTIL)
    assert (metrics.loss, metrics.labels, metrics.finite) == (0, 0, True)
    assert_close(state, first_state())


def test_accumulation_weighs_every_label_alike():
    target, batch = cases.pair(CASE)[0], packed([generated(0, 2)], [generated(1, 30)], [])
    parts = dataclasses.replace(DISTIL, accumulate=3, rematerialise=True)
    whole, accumulated = (step(target, first_state(), batch, SGD, o) for o in (DISTIL, parts))
    assert_close((whole[0], whole[1].loss), (accumulated[0], accumulated[1].loss))


def test_a_step_that_is_not_finite_changes_nothing():
    target, batch = cases.pair(CASE)[0], packed([generated(1)], [], [])
    broken = target.replace(norm=target.norm.replace(weight=jnp.nan * target.norm.weight))
    state, metrics = step(broken, first_state(), batch, SGD, DISTIL)
    assert not metrics.finite
    jax.tree.map(np.testing.assert_array_equal, state, first_state())


@pytest.mark.exhaustive
@pytest.mark.parametrize("sizes", [{"vocabulary": 95}, {"kind": "dflash2"}], ids=str)
def test_a_drafter_that_overfits_one_answer_has_whole_blocks_accepted(sizes, tmp_path):
    target, answer = cases.pair(CASE)[0], generated(1, 17)
    drafter = dd.training.new_drafter(target, layers=1, block_size=4, **sizes)
    optimiser, objective = optax.adam(1e-2), Objective(dtype="bfloat16")
    state, batch = (
        TrainState.create(drafter, optimiser),
        featured(target, drafter, packed([answer])),
    )
    for _ in range(80):
        state, _ = step(target, state, batch, optimiser, objective)
    dd.save_drafter(state.drafter, tmp_path)
    trained = dd.load_drafter(tmp_path, target)
    [reply] = dd.generate(
        target, trained, [cases.prompts(CASE)[1]], tree=dd.Chain(), max_new_tokens=17
    )
    assert reply.rounds == [4, 4, 4, 4]
    assert trained.kind == "dflash" or np.abs(trained.selector.successors).max() > 0
