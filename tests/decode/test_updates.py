"""New weights for an engine that is running, and targets from arrays in memory."""

import logging

import jax
import numpy as np
import pytest
import safetensors.numpy

import ddtree_jax as dd
from ddtree_jax.evaluation import Recording
from ddtree_jax.evaluation.provenance import inputs_identity, models_identity
from ddtree_jax.training import Recipe, new_drafter
from ddtree_jax.training.data.corpus import Shards
from ddtree_jax.training.run.run_folder import claim_run
from tests import cases, toys

CASE = "qwen2-sliding-target"
FOLDER = cases.FIXTURES / CASE / "target"
PROMPT = list(range(3, 83))


def tensors():
    return safetensors.numpy.load_file(FOLDER / "model.safetensors")


@pytest.fixture(scope="module")
def other():
    """The target with other keys and values, so that nothing in an old KV cache is right."""
    changed = {name: -x if "k_proj" in name else x for name, x in tensors().items()}
    return dd.load_target(FOLDER, tensors=changed)


def plainly(target, prompt, count):
    [reply] = dd.generate(target, None, [prompt], max_new_tokens=count, ignore_eos=True)
    return list(reply.token_ids)


def submit(engine, prompt, count):
    engine.submit(dd.Request(prompt, max_new_tokens=count, ignore_eos=True))


def last_reply(engine):
    replies = []
    while engine.unfinished:
        replies += [update.reply for update in engine.step() if update.reply]
    return replies[-1]


def test_arrays_in_memory_give_the_target_that_their_files_do(tmp_path):
    (tmp_path / "config.json").write_bytes((FOLDER / "config.json").read_bytes())
    arrays = {name: jax.numpy.asarray(x) for name, x in tensors().items()}
    loaded, stored = dd.load_target(tmp_path, tensors=arrays), cases.pair(CASE)[0]
    for array in arrays.values():
        array.delete()
    for found, wanted in zip(*map(jax.tree.leaves, (loaded, stored)), strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda t: t.update(extra=np.zeros(1)), "extra"),
        (lambda t: t.update({"model.norm.weight": [1.0]}), "model.norm.weight is a list"),
        (lambda t: t.update({"model.norm.weight": np.ones(3, "f")}), r"has shape \(3,\)"),
    ],
)
def test_wrong_arrays_are_refused_by_name(change, message):
    arrays = tensors()
    change(arrays)
    with pytest.raises(dd.InputError, match=message):
        dd.load_target(FOLDER, tensors=arrays)


def test_after_an_update_all_further_tokens_are_the_new_targets(other, caplog):
    target, drafter = cases.pair(CASE)
    engine = dd.Engine(target, drafter, tree=dd.BestFirst(3))
    for _ in range(2):
        submit(engine, PROMPT, 16)
        before = last_reply(engine)
    assert before.cached_tokens > 0
    wanted = plainly(other, PROMPT, 16)
    assert wanted != list(before.token_ids)

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        engine.update(target=other)
        submit(engine, PROMPT, 16)
        after = last_reply(engine)
    assert "Compiling" not in caplog.text
    assert (list(after.token_ids), after.cached_tokens, engine.target) == (wanted, 0, other)

    submit(engine, PROMPT, 16)
    first = [token for _ in range(3) for x in engine.step(1) for token in x.token_ids]
    engine.update(target=target)
    assert first == wanted[: len(first)]
    assert 0 < len(first) < 12
    rest = plainly(target, PROMPT + first, 16 - len(first))
    assert list(last_reply(engine).token_ids) == first + rest


def test_a_new_drafter_gives_the_rounds_that_it_would_in_a_new_engine():
    target, drafter = cases.pair(CASE)
    spoilt = jax.tree.map(lambda x: 0 * x, drafter)
    engine, prompt = dd.Engine(target, spoilt, tree=dd.BestFirst(3)), cases.prompts(CASE)[0]
    submit(engine, prompt, 16)
    before = last_reply(engine)
    engine.update(drafter=drafter)
    submit(engine, prompt, 16)
    options = {"tree": dd.BestFirst(3), "max_new_tokens": 16, "ignore_eos": True}
    [wanted] = dd.generate(target, drafter, [prompt], **options)
    assert last_reply(engine).rounds == wanted.rounds != before.rounds


def test_weights_that_do_not_fit_are_refused_and_change_nothing(other):
    target, drafter = cases.pair(CASE)
    engine = dd.Engine(target, drafter, tree=dd.BestFirst(3))
    refusals = {
        "differs from the engine's in its config": {"target": toys.pair()[0]},
        "the same dtype and weights": {"target": dd.load_target(FOLDER, weights="int8")},
        "another kind or config": {"target": other, "drafter": new_drafter(target, layers=1)},
        "cannot be a dict": {"target": tensors()},
    }
    for message, weights in refusals.items():
        with pytest.raises(dd.InputError, match=message):
            engine.update(**weights)
    with pytest.raises(AttributeError, match=r"call update\(target=...\)"):
        engine.target = other
    with pytest.raises(dd.InputError, match="made with no drafter"):
        dd.Engine(target).update(drafter=drafter)
    submit(engine, PROMPT, 16)
    assert list(last_reply(engine).token_ids) == plainly(target, PROMPT, 16)


@pytest.mark.parametrize("change", [{"num_experts_per_tok": 1}, {"norm_topk_prob": False}])
def test_the_same_experts_with_other_routing_are_another_target(change, tmp_path):
    target, drafter = cases.pair("qwen3-moe")
    other = dd.load_target(cases.edited("qwen3-moe/target", tmp_path / "other", **change))
    recording = Recording((), models_identity(target, drafter) | inputs_identity(target, drafter))
    uses = [
        lambda model: dd.Engine(target).update(target=model),
        lambda model: recording.check_models(model, drafter),
        lambda model: Shards.for_corpus(model, tmp_path / "corpus"),
        lambda model: claim_run(tmp_path / "run", Recipe(), model, "", type(drafter), None),
    ]
    for use in uses:
        use(target)
        with pytest.raises(dd.InputError, match="routing of experts"):
            use(other)
