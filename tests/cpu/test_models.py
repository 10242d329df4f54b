"""Whole models that are wide enough for the CPU kernels, against the same ones on XLA alone."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import ddtree_jax as dd
from ddtree_jax.cli import main
from ddtree_jax.cpu import library
from ddtree_jax.evaluation import Replay, record
from ddtree_jax.layers.skeleton import Scope, initialise
from ddtree_jax.ops.mesh import make_mesh
from ddtree_jax.serve.inbox import Inbox
from ddtree_jax.targets.registry import declare_target
from ddtree_jax.training import new_drafter
from tests import cases, toys
from tests.decode.test_engine import drain
from tests.pallas.conditions import needs_cpu_kernels

pytestmark = [pytest.mark.slow, needs_cpu_kernels]

DENSE = {"model_type": "qwen3", "vocab_size": 301, "hidden_size": 256, "intermediate_size": 160}
DENSE |= {
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
EXPERTS = DENSE | {"model_type": "qwen3_moe", "moe_intermediate_size": 128, "num_experts": 4}
EXPERTS |= {"num_experts_per_tok": 2}
PROMPTS = [[*range(5, 45)], [7, 3]]


def write_target(folder, config, dtype=jnp.bfloat16):
    target = initialise(declare_target(config, Scope(make_mesh())), 0, make_mesh(), dtype)
    tensors = jax.tree.map(np.ascontiguousarray, target.names.published(target))
    for name in [name for name in tensors if ".experts." in name]:
        prefix, fused = name.rsplit(".", 1)
        parts = ["down"] if fused == "down_proj" else ["gate", "up"]
        for part, array in zip(parts, np.split(tensors.pop(name), len(parts), 1), strict=True):
            tensors |= {f"{prefix}.{n}.{part}_proj.weight": x.copy() for n, x in enumerate(array)}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def answers(target, drafter=None):
    options = {"batch_size": 2, "max_new_tokens": 12, "temperature": 0.5}
    replies = dd.generate(target, drafter, PROMPTS, tree=dd.BestFirst(3), **options)
    return replies[0].attention, [reply.token_ids for reply in replies]


@pytest.mark.parametrize("config", [DENSE, pytest.param(EXPERTS, marks=pytest.mark.exhaustive)])
def test_the_kernels_leave_the_tokens_as_they_are(config, tmp_path, monkeypatch):
    target = dd.load_target(write_target(tmp_path, config))
    assert (target.dtype, target.head.weight.stored.values.dtype) == (jnp.float32, jnp.bfloat16)
    name, tokens = answers(target, new_drafter(target, layers=1, block_size=4, mask_token_id=0))
    monkeypatch.setattr(library, "is_ready", lambda: False)
    monkeypatch.setattr(library, "call", None)
    assert (name, answers(dd.load_target(tmp_path))) == ("cpu", ("xla", tokens))


@pytest.mark.exhaustive
def test_a_mesh_leaves_the_tokens_as_they_are(tmp_path):
    folder = write_target(tmp_path, DENSE)
    assert answers(dd.load_target(folder, mesh=(2, 2))) == answers(dd.load_target(folder))


@pytest.mark.parametrize("stored", [jnp.float32, jnp.float16])
def test_a_weight_is_never_rounded_for_their_sake(stored, tmp_path):
    target = dd.load_target(write_target(tmp_path, DENSE, stored))
    assert {x.dtype for x in jax.tree.leaves(target)} == {jnp.dtype("float32")}


@pytest.mark.parametrize("config", [DENSE, EXPERTS], ids=["dense", "experts"])
def test_the_identity_knows_the_weights_and_not_their_layout(config, tmp_path):
    folder = write_target(tmp_path, config)
    exact, int8 = (
        {dd.load_target(folder, mesh=mesh, weights=weights).identity() for mesh in ((1, 1), (1, 2))}
        for weights in (None, "int8")
    )
    assert (len(exact), len(int8), exact == int8) == (1, 1, False)


@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        ("qwen2-sliding-target", (1, 1)),
        ("qwen3-moe", (1, 1)),
        ("qwen3.5-hybrid", (1, 1)),
        ("qwen3-moe", (2, 2)),
    ],
)
def test_int8_is_small_and_close_to_the_logits_of_transformers(case, mesh):
    target = dd.load_target(cases.FIXTURES / case / "target", weights="int8", mesh=mesh)
    wanted = cases.arrays(case)
    logits = cases.forward(target, wanted["input_ids"][None].astype(np.int32))[0][0]
    error = np.abs(logits - wanted["target_logits"]).mean() / wanted["target_logits"].std()
    assert 1e-4 < error < 0.03
    assert {x.dtype.name for x in jax.tree.leaves(target) if x.size > 2048} == {"int8"}


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (DENSE, {"dtype": "bfloat16"}),
        (EXPERTS, {"weights": "int8"}),
        (DENSE, {"weights": "int8"}),
        pytest.param(EXPERTS, {"dtype": "bfloat16"}, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.usefixtures("optimised")
def test_a_token_has_the_same_bits_in_a_batch_of_trees_as_alone(config, options, tmp_path):
    target = dd.load_target(write_target(tmp_path, config | {"num_hidden_layers": 2}), **options)
    drafter = new_drafter(target, layers=1, block_size=4, mask_token_id=0)

    def features(tree, batch_size):
        engine = dd.Engine(target, drafter, tree=tree, batch_size=batch_size, keep_features=[1])
        for prompt in PROMPTS:
            engine.submit(dd.Request(prompt, max_new_tokens=40))
        replies = drain(engine)
        return [replies[ticket].features.tobytes() for ticket in range(2)], replies[0]

    alone, plain = features(None, 1)
    together, reply = features(toys.Scripted.of(plain.token_ids, right=4), 2)
    assert alone == together
    assert max(reply.rounds) > 3


def test_a_language_model_drafts_in_int8(tmp_path):
    target = dd.load_target(write_target(tmp_path, DENSE), weights="int8")
    itself = dd.load_drafter(tmp_path, target)
    [plain], [drafted] = (
        dd.generate(target, each, PROMPTS[1:], tree=dd.BestFirst(3), max_new_tokens=12)
        for each in (None, itself)
    )
    assert drafted.token_ids == plain.token_ids
    assert drafted.acceptance_length > 1.8


def test_replay_follows_whether_the_recorded_drafter_was_rounded(tmp_path):
    target = dd.load_target(write_target(tmp_path, DENSE))
    drafter = new_drafter(target, layers=1, block_size=3, mask_token_id=0)
    predicted = []
    for own in (drafter, drafter.replace(exact=True)):
        recording = record(target, own, PROMPTS[:1], max_new_tokens=6)
        [live] = dd.generate(target, own, PROMPTS[:1], tree=dd.Chain(), max_new_tokens=6)
        predicted += Replay(target, drafter, recording)(dd.Chain()).predicted
        assert predicted[-1] == pytest.approx(live.predicted, abs=1e-6)
    assert predicted[0] != pytest.approx(predicted[1], abs=1e-6)


def test_what_int8_made_is_not_taken_for_the_exact_models(tmp_path, capsys):
    folder = cases.FIXTURES / "qwen2-sliding-target"
    pair = ["--target", str(folder / "target"), "--drafter", str(folder / "drafter")]
    ablate = ["ablate", *pair, "--recording", str(cases.FIXTURES / "stored/answer.recording")]
    assert main([*ablate, "--weights", "int8"]) == 2
    (tmp_path / "b").write_text('{"input_ids": [1], "token_ids": [1], "rounds": []}')
    assert main(["diagnose", *pair, "--baseline", str(tmp_path / "b"), "--weights", "int8"]) == 2
    errors = capsys.readouterr().err
    assert "other weights (exact, not int8)" in errors
    assert "made with exact weights, and the target has int8" in errors


@pytest.mark.parametrize(
    ("folder", "weights", "message"),
    [("qwen3/target", "int4", "use 'int8'"), ("references/fp8-block", "int8", "quantised already")],
)
def test_other_weights_are_refused(folder, weights, message):
    with pytest.raises(dd.InputError, match=message):
        dd.load_target(cases.FIXTURES / folder, weights=weights)


def test_a_pending_interrupt_ends_a_step_after_one_round(tmp_path):
    target = dd.load_target(write_target(tmp_path, DENSE))
    engine, inbox = dd.Engine(target), Inbox(interruptible=True)
    engine.submit(dd.Request(PROMPTS[1], max_new_tokens=30))
    counts = [len(engine.step()[0].token_ids) for _ in range(2)]
    inbox.put("cancel")
    counts.append(len(engine.step()[0].token_ids))
    inbox.get()
    counts.append(len(engine.step()[0].token_ids))
    assert counts == [1, 8, 1, 8]
    assert [inbox.rounds(seconds) for seconds in (0, 0.001, 0.02, 3)] == [2, 8, 5, 1]
