"""Against transformers, the `dflash` package and the DDTree authors' builder."""

import functools

import jax
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.decode.state import Status
from tests import cases

SHAPES = {"plain": None, "chain": dd.Chain()} | {f"tree:{n}": dd.BestFirst(n) for n in (3, 12, 63)}


@functools.cache
def prefilled(case, mesh=(1, 1)):
    limit = cases.expected(case)["max_new_tokens"]
    requests = [dd.Request(ids, max_new_tokens=limit) for ids in cases.prompts(case)]
    models = cases.pair(case, mesh)
    return cases.prefill(*models, dd.new_state(*models, requests))


def check(case, method, mesh=(1, 1)):
    state = cases.run(*cases.pair(case, mesh), prefilled(case, mesh), SHAPES[method])
    done = jax.device_get(state.sequences)
    for row, wanted in enumerate(cases.expected(case)["rows"]):
        assert done.answer(row) == wanted["token_ids"]
        assert Status(done.status[row]).name.lower() == wanted["finish_reason"]
        rounds = wanted["rounds"].get(method, [1] * (len(wanted["token_ids"]) - 1))
        assert done.rounds[row, : done.round_count[row]].tolist() == rounds
        if predicted := wanted.get("predicted", {}).get(method):
            np.testing.assert_allclose(done.predicted[row, : len(rounds)], predicted, atol=1e-3)
    return state


@pytest.mark.parametrize("case", cases.CASES)
def test_a_batch_of_unequal_prompts_gives_each_reference_run(case):
    check(case, "tree:12" if "tree:12" in cases.expected(case)["rows"][0]["rounds"] else "chain")


@pytest.mark.parametrize("method", ["plain", "chain", "tree:3", "tree:63"])
def test_every_method(method):
    check("qwen2-sliding-target", method)


def test_a_tree_from_the_dflash2_selector_holds_its_chain_and_more():
    drafts = cases.draft(*cases.pair("dflash2"), prefilled("dflash2"))
    chain, tree = (jax.jit(dd.build)(SHAPES[name], drafts) for name in ("chain", "tree:63"))
    assert np.isclose(chain.log_prob[:, :3, None], tree.log_prob[:, None]).any(-1).all()
    assert (np.exp(tree.log_prob).sum(-1) > np.exp(chain.log_prob).sum(-1)).all()


@pytest.mark.parametrize(
    ("case", "mesh"),
    [("qwen3-moe", (2, 2)), pytest.param("qwen3.5-hybrid", (1, 4), marks=pytest.mark.exhaustive)],
)
def test_a_mesh_changes_nothing(case, mesh):
    state = check(case, "tree:12", mesh)
    for array in jax.tree.leaves((state.cache, state.drafter_cache)):
        assert array.addressable_shards[0].data.size * 4 == array.size
