"""One suite for every family. Prompts outrun each window, and each indexer's count."""

import dataclasses
import functools
import json

import jax
import numpy as np
import optax
import pytest

import ddtree_jax as dd
from ddtree_jax.layers import ByPosition, conversion
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.ops import backend
from ddtree_jax.ops.matmul.xla import gpu_xla_matmul
from ddtree_jax.ops.mesh import make_mesh
from ddtree_jax.targets.registry import declare_target
from ddtree_jax.training import Decayed, Document, Objective, TrainState, new_drafter, pack_rows
from tests import cases, toys
from tests.pallas.conditions import needs_cpu_kernels

TRAINED = ("deepseek-mla", "glm5-indexer", "gemma4", "gpt-oss")
FOLDERS = {name: f"{name}/target" for name in TRAINED} | {
    name: f"references/{name}"
    for name in (
        *("llama-linear-rope-biases", "qwen3-sliding-yarn", "moe-fused-experts"),
        *("qwen3.5-moe-multimodal", "kimi-k25", "glm4-moe", "glm4-moe-lite", "deepseek-v32"),
        *("gemma3", "gemma4-experts", "gemma4-unified"),
        *("mistral", "ministral", "smollm3", "granite", "granite-moe"),
    )
}
NEW_TOKENS = 20
_random = np.random.default_rng(0)
PROMPTS = [_random.integers(30, size=size).tolist() for size in (41, 1, 12, 6)]
REQUESTS = [
    dd.Request(prompt, max_new_tokens=NEW_TOKENS, temperature=heat, stop_ids=())
    for prompt, heat in zip(PROMPTS, (0, 0, 1, 0.7), strict=True)
]


def each_family(*in_ci, of=FOLDERS):
    marked = [pytest.param(x, marks=() if x in in_ci else pytest.mark.exhaustive) for x in of]
    return pytest.mark.parametrize("name", marked)


@functools.cache
def load(name, **options):
    return dd.load_target(cases.FIXTURES / FOLDERS[name], **options)


def drafter_for(target):
    return new_drafter(target, layers=1, kv_heads=2, block_size=toys.DEPTH + 1, mask_token_id=0)


class Foresight(toys.Scripted):
    """Beside its decoys, follows one of the answers that hold the root at its place."""

    def __call__(self, draft):
        row = (self.answer[:, draft.position - 1] == draft.root).argmax()
        return toys.Scripted.__call__(self.replace(answer=self.answer[row]), draft)


def decode(target, answers=None, requests=REQUESTS):
    """Plainly, or with trees that know `answers`. Returns the tokens and the last state."""
    drafter = shape = None
    if answers:
        drafter, padded = drafter_for(target), np.pad(np.int32(answers), [(0, 0), (0, toys.DEPTH)])
        shape = Foresight.of([]).replace(answer=padded)
    state, stack = dd.new_state(target, drafter, requests), target.config
    features = ByPosition.empty(state.rows, 64, 1, stack.hidden_size, dtype=target.dtype)
    state = state.replace(features=features, kept_layers=(stack.depth - 1,))
    state = cases.run(target, drafter, cases.prefill(target, drafter, state), shape)
    done = jax.device_get(state.sequences)
    assert not answers or done.rounds.max() == toys.DEPTH + 1
    return [done.answer(row) for row in range(len(requests))], state


@functools.cache
def plain(name):
    return decode(load(name))[0]


@each_family("glm5-indexer")
def test_trees_give_the_tokens_of_plain_decoding_greedy_and_sampled(name):
    answers, state = decode(load(name), plain(name))
    assert answers == plain(name)
    # One pass over the whole text reads no cache.
    whole = cases.forward(load(name), np.asarray(state.sequences.tokens)[:, :64])[1][-1]
    for row, length in enumerate(np.asarray(state.sequences.length)):
        np.testing.assert_allclose(
            state.features.values[row, :length, 0], whole[row, :length], atol=2e-4
        )


@each_family()
def test_so_they_do_on_a_mesh(name):
    target = load(name, mesh=(2, 2))
    assert decode(target, plain(name))[0] == plain(name)
    assert target.identity() == load(name).identity() == load(name, dtype="bfloat16").identity()


@each_family(of=TRAINED)
def test_so_they_do_in_the_forms_that_save_launches(name, monkeypatch):
    wanted = plain(name)[:1]
    gpu = dataclasses.replace(
        backend.XLA_ON_CPU, matmul=gpu_xla_matmul, least_tokens=2, joins_heads=True
    )
    monkeypatch.setattr(backend, "XLA_ON_CPU", gpu)
    target = load.__wrapped__(name)
    assert (
        decode(target, None, REQUESTS[:1])[0] == decode(target, wanted, REQUESTS[:1])[0] == wanted
    )


@needs_cpu_kernels
@each_family(of=(*TRAINED, "gemma4-experts"))
@pytest.mark.parametrize("options", [{}, {"weights": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_on_the_cpu_kernels_a_token_has_the_same_bits_in_a_tree(name, options, monkeypatch):
    monkeypatch.setattr(conversion, "is_large", lambda _: True)
    target = load.__wrapped__(name, **options)
    assert target.attention == "cpu"
    answers, alone = decode(target)
    np.testing.assert_array_equal(decode(target, answers)[1].features.values, alone.features.values)
    assert options or answers == plain(name)


@each_family()
@pytest.mark.parametrize("options", [{"weights": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_fewer_bits_change_the_logits_little(name, options):
    """But for the many tokens at which rounding changes a random router's or indexer's choice."""
    tokens = np.int32(PROMPTS[:1])
    exact, rounded = (cases.forward(load(name, **each), tokens)[0] for each in ({}, options))
    errors = np.abs(rounded - exact).mean(-1) / exact.std()
    assert 1e-4 < np.quantile(errors, 0.25) < 0.06


@each_family()
def test_a_drafter_learns_from_it(name):
    target, optimiser = load(name, mesh=(2, 2)), optax.adam(1e-2)
    rows = [
        [Document(np.array(prompt + answer), np.arange(len(prompt) + NEW_TOKENS) >= len(prompt))]
        for prompt, answer in zip(PROMPTS, plain(name), strict=True)
    ]
    batch = pack_rows(rows, 64, 8, np.random.default_rng(0))
    step = jax.jit(dd.train_step, static_argnums=(3, 4))
    state, losses = TrainState.create(drafter_for(target), optimiser), []
    for _ in range(20):
        state, metrics = step(target, state, batch, optimiser, Objective(Decayed()))
        losses.append(float(metrics.loss))
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek-mla", "scoring_func", "softmax"),
        ("deepseek-mla", "topk_method", "greedy"),
        ("deepseek-mla", "moe_layer_freq", 2),
        ("deepseek-mla", "n_group", 5),
        ("deepseek-mla", "topk_group", 5),
        ("deepseek-mla", "topk_group", None),
        ("deepseek-mla", "auto_map", {"AutoModelForCausalLM": "mine.Model"}),
        ("glm4-moe", "hidden_act", "gelu"),
        ("glm5-indexer", "rope_interleave", False),
        ("glm5-indexer", "indexer_rope_interleave", False),
        ("glm5-indexer", "indexer_types", ["shared", "full", "full", "full"]),
        ("glm5-indexer", "mlp_bias", True),
        ("deepseek-v32", "index_topk_freq", 2),
        ("gemma4-experts", "hidden_size_per_layer_input", 8),
        ("gemma4-experts", "num_kv_shared_layers", 1),
        ("gemma4-experts", "hidden_activation", "silu"),
        ("gemma4-experts", "use_bidirectional_attention", "all"),
        ("gemma4-experts", "attn_logit_softcapping", 50.0),
        ("gemma4-experts", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("gemma4-unified", "enable_moe_block", True),
        ("gpt-oss", "experts_per_token", 3),
    ],
)
def test_a_key_that_is_not_obeyed_is_refused_by_name(name, key, value, tmp_path):
    with pytest.raises(dd.InputError, match=key):
        dd.load_target(cases.edited(FOLDERS[name], tmp_path / "model", **{key: value}))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deepseek-mla", {"routed_scaling_factor": 2.0, "rope_interleave": False, "n_group": 2}),
        ("glm5-indexer", {"index_topk": 7}),
        ("gemma4-experts", {"final_logit_softcapping": 9.0, "top_k_experts": 1}),
        ("gpt-oss", {"swiglu_limit": 6.0, "num_experts_per_tok": 1}),
    ],
)
def test_a_setting_that_changes_no_weight_changes_the_identity(name, changes):
    raw = json.loads(load(name).config_json)
    variants = [raw, *(raw | {key: value} for key, value in changes.items())]
    found = [declare_target(each, Scope(make_mesh())).config.identity() for each in variants]
    assert len(set(map(json.dumps, found))) == len(variants)


def test_kimi_loads_under_its_published_names_and_never_runs_its_code(tmp_path):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("model.blocks.", "model.layers.")] = tensors.pop(name)

    code = {"AutoModelForCausalLM": "modeling_kimi_k25.KimiK25ForConditionalGeneration"}
    folder = cases.edited(FOLDERS["kimi-k25"], tmp_path / "model", tensors=rename, auto_map=code)
    targets = (dd.load_target(folder), load("kimi-k25"))
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(target)) for target in targets))


def test_only_an_mtp_head_may_follow_the_last_layer(tmp_path):
    source, no_head = FOLDERS["deepseek-mla"], {"num_nextn_predict_layers": 0}
    dd.load_target(cases.edited(source, tmp_path / "head", **no_head))
    with pytest.raises(dd.InputError, match=r"model\.layers\.3\."):
        dd.load_target(cases.edited(source, tmp_path / "layer", num_hidden_layers=3, **no_head))


def test_a_tensor_that_no_layer_reads_is_refused(tmp_path):
    """Its layer shares an earlier indexer."""

    def add(tensors):
        name = "model.layers.{}.self_attn.indexer.wk.weight"
        tensors[name.format(1)] = tensors[name.format(0)]

    with pytest.raises(dd.InputError, match=r"layers\.1\.self_attn\.indexer"):
        dd.load_target(cases.edited(FOLDERS["glm5-indexer"], tmp_path / "model", tensors=add))


@needs_cpu_kernels
@each_family("deepseek-mla", "gemma4-experts", of=[x for x in FOLDERS if "3.5" not in x])
def test_an_optimising_compiler_gives_a_token_the_same_bits_in_any_batch(name, monkeypatch):
    """Only then does XLA fuse multiplications and additions, in some loops and not in others."""
    monkeypatch.setattr(conversion, "is_large", lambda _: True)
    target, tokens = load.__wrapped__(name, weights="int8"), np.int32(PROMPTS[0])[:32, None]
    forward = jax.jit(
        cases.forward.__wrapped__, compiler_options={"xla_backend_optimization_level": 2}
    )
    whole = forward(target, tokens)[1][-1]
    for rows in (1, 6):
        parts = [forward(target, tokens[n : n + rows])[1][-1] for n in range(0, 30, rows)]
        np.testing.assert_array_equal(np.concatenate(parts), whole[:30])
