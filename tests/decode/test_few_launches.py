"""The forms that save launches on a GPU, run on the CPU against the reference runs."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.layers.attention import KeyValueCache
from ddtree_jax.layers.cache import AcceptedPath
from ddtree_jax.layers.rope import Rope
from ddtree_jax.ops import append, backend, tree_solve
from ddtree_jax.ops.matmul.fused import Heads
from ddtree_jax.ops.matmul.xla import gpu_xla_matmul
from ddtree_jax.ops.norm import Norm, normalise_in_any_order
from ddtree_jax.pallas import KeyValues
from ddtree_jax.tree import growth, ngrams, top_k
from tests import cases
from tests.pallas.conditions import GPU, needs_kernels

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        ("qwen3", None),
        ("qwen2-sliding-target", dd.BestFirst(12)),
        pytest.param("qwen3.5-hybrid", None, marks=pytest.mark.exhaustive),
        pytest.param("qwen3.5-hybrid", dd.BestFirst(12), marks=pytest.mark.exhaustive),
    ],
)
def test_one_row_gives_the_reference_tokens(case, shape, monkeypatch):
    like_a_gpu = dataclasses.replace(
        backend.XLA_ON_CPU, matmul=gpu_xla_matmul, least_tokens=2, joins_heads=True
    )
    monkeypatch.setattr(backend, "XLA_ON_CPU", like_a_gpu)
    for module in (growth, ngrams, top_k):
        monkeypatch.setattr(module, "by_device", lambda x, cuda, other: cuda(x))
    target, drafter = cases.pair.__wrapped__(case)
    assert target.layers[-1].mixer.joins_heads
    models, expected = (target, shape and drafter), cases.expected(case)
    request = dd.Request(cases.prompts(case)[2], max_new_tokens=expected["max_new_tokens"])
    state = cases.run(*models, cases.prefill(*models, dd.new_state(*models, [request])), shape)
    assert state.sequences.answer(0) == expected["rows"][2]["token_ids"]
    if shape:
        rounds = state.sequences.rounds[0, : state.sequences.round_count[0]]
        assert rounds.tolist() == expected["rows"][2]["rounds"]["tree:12"]


@pytest.mark.parametrize("size", [8, 10, 32])
def test_both_forms_of_rotation_agree(size):
    rotation = Rope((1.0, 0.3, 0.1, 0.01), 1.1).at(jnp.arange(5))
    x = np.random.default_rng(0).normal(size=(5, 3, size)).astype("f")
    found = Heads(*rotation, None, None, 1, 1, size)(x.reshape(5, -1)).reshape(x.shape)
    np.testing.assert_allclose(found[:, :2], rotation(x[:, :2]), atol=1e-6)
    np.testing.assert_array_equal(found[:, 2], x[:, 2])


@pytest.fixture
def interpret():
    from jax.experimental.pallas import mosaic_gpu

    return None if GPU else mosaic_gpu.InterpretGPUParams()


@needs_kernels
def test_the_kernel_that_appends_passes_its_self_test(interpret):
    assert append.try_kernel(interpret, caches=2, heads=1) == {"error": 0, "repeatable": True}


@needs_kernels
@pytest.mark.parametrize("pages", [None, [[-1, 1], [0, -1]]])
def test_caches_commit_together_what_each_would_alone(pages, interpret, monkeypatch):
    kind = functools.partial(KeyValueCache, pages=pages and np.array(pages))
    capacity = 4 if pages else 8
    monkeypatch.setattr(append, "kernel_serves", lambda *_: True)
    monkeypatch.setattr(append, "append", functools.partial(append.append, interpret=interpret))
    random = np.random.default_rng(0)

    def layers(kind, *tokens):
        return [kind(*random.normal(size=(2, 2, 2, *tokens, 128)).astype("f")) for _ in range(2)]

    caches, pending = jax.device_put((layers(kind, capacity), layers(KeyValues, 1, 5)))
    path = AcceptedPath(jnp.array([[0, 2, 3], [0, 4, 0]]), jnp.array([3, 1]), jnp.array([5, 1]))
    together = jax.jit(lambda: caches[0].commit_group(caches, pending, path, None, "sm90"))()
    alone = [cache.commit(new, path) for cache, new in zip(caches, pending, strict=True)]
    jax.tree.map(np.testing.assert_array_equal, together, alone)


@needs_kernels
def test_the_delta_rules_kernel_solves_as_xla_does(interpret):
    result = tree_solve.try_kernel(interpret, heads=1, nodes=11)
    assert result["error"] < 1e-5
    assert result["repeatable"]


@pytest.mark.parametrize("outlier", [1, 3000])
def test_the_last_norm_on_a_gpu_does_not_depend_on_the_order_of_its_sum(outlier):
    random = np.random.default_rng(0)
    x, order = random.normal(size=(64, 4096)).astype("f"), random.permutation(4096)
    x[:, 0], x[0] = outlier, 0
    norm, run = Norm(np.ones(4096, "f"), 1e-6), jax.jit(normalise_in_any_order)
    np.testing.assert_array_equal(run(x, norm)[:, order], run(x[:, order], norm))
    exact = x / np.sqrt(np.square(x, dtype=float).mean(-1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(run(x, norm), exact, rtol=3e-6)
