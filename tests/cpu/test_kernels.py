"""The CPU kernels alone, against float64 NumPy. `test_back_ends.py` has attention's main suite."""

import os
import platform
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.cpu import library, product
from ddtree_jax.pallas.tiling import Sizes
from tests.pallas.conditions import needs_cpu_kernels
from tests.pallas.problems import assert_solves, make_problem

pytestmark = needs_cpu_kernels

PROBLEM = make_problem(Sizes(2, 6, 2, nodes=7, capacity=80, head_size=24), "float32", (77, 3))


@jax.jit
def attend(*operands):
    return dd.tree_attention(*operands, implementation="cpu")


def operands(tokens, outputs, inputs):
    assert library.is_ready()
    random = np.random.default_rng(outputs)
    x, weight = (random.standard_normal((n, inputs), np.float32) for n in (tokens, outputs))
    return x, weight.astype(jnp.bfloat16)


@pytest.mark.parametrize("sizes", [(1, 1, 32), (7, 25, 64), (15, 1001, 96), (33, 194, 1536)])
def test_a_product_has_the_precision_of_float32(sizes):
    x, weight = operands(*sizes)
    exact = x.astype(float) @ weight.astype(float).T
    np.testing.assert_allclose(product.multiply(x, weight), exact, atol=2e-6 * sizes[2] ** 0.5)


def test_a_product_does_not_depend_on_the_other_tokens():
    x, weight = operands(15, 200, 576)
    alone = [product.multiply(token[None], weight)[0] for token in x]
    np.testing.assert_array_equal(product.multiply(x, weight), alone)


def test_a_product_can_be_mapped_and_differentiated():
    def loss(multiply):
        return lambda x, weight: jnp.sin(jax.vmap(multiply, (0, None))(x, weight)).sum()

    x, weight = operands(6, 10, 32)
    ours, theirs = (
        jax.grad(loss(multiply), (0, 1))(x.reshape(2, 3, 32), weight)
        for multiply in (product.multiply, lambda x, weight: x @ weight.astype(jnp.float32).T)
    )
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-4)
    np.testing.assert_allclose(*(g[1].astype(jnp.float32) for g in (ours, theirs)), atol=0.05)


def test_attention_has_the_precision_of_float32():
    assert_solves(attend, PROBLEM)


def test_a_node_gets_the_same_bits_in_a_tree_as_in_a_plain_step():
    query, own, context, mask = tree = make_problem(Sizes(1, 6, 2, 19, 99, 64), "float32", 70)
    node = 18
    *ancestors, _ = (other for other in range(19) if mask.bits[0, 0, node, 0] >> other & 1)
    assert 0 < len(ancestors) < node
    end = mask.end + len(ancestors)
    committed = jax.tree.map(
        lambda far, near: jnp.array(far).at[:, :, 70 : end.item()].set(near[:, :, 0, ancestors]),
        context,
        own,
    )
    alone = jax.tree.map(lambda x: x[:, :, :, node:], (query, own))
    step = mask.replace(end=end, positions=end[..., None], bits=np.ones((1, 1, 1, 1), np.uint32))
    np.testing.assert_array_equal(attend(*alone, committed, step), attend(*tree)[:, :, :, node:])


def test_each_block_attends_to_its_own_range():
    other = make_problem(Sizes(2, 6, 2, 7, 80, 24), "float32", (40, 2), starts=1, seed=1)
    query, own = jax.tree.map(lambda *x: np.concatenate(x, 2), PROBLEM[:2], other[:2])
    mask = jax.tree.map(lambda *x: np.concatenate(x, 1), PROBLEM.mask, other.mask)
    both = (query, own, PROBLEM.context, mask)
    np.testing.assert_allclose(attend(*both), dd.tree_attention(*both), atol=2e-5)


def test_a_live_nan_reaches_the_output():
    query, own, context, mask = jax.tree.map(np.copy, PROBLEM)
    context.keys[0, 0, 5, 0] = np.nan
    spoilt = np.isnan(attend(query, own, context, mask))
    assert spoilt[0, :3].all()
    assert not spoilt[0, 3:].any()


def test_a_range_is_clipped_to_the_cache():
    whole = make_problem(Sizes(1, 2, 1, 3, 16, 8), "float32", 16)
    beyond = whole.mask.replace(start=whole.mask.start - 99, end=whole.mask.end + 10**9)
    np.testing.assert_array_equal(attend(*whole[:3], beyond), attend(*whole))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": PROBLEM.query.astype(jnp.bfloat16)}, "takes float32, not bfloat16"),
        ({"query": PROBLEM.query[..., :20]}, "multiples of 8"),
        ({"query": PROBLEM.query[:, :5]}, "do not suit"),
        ({"context": jax.tree.map(lambda x: x[:1], PROBLEM.context)}, "do not suit"),
    ],
)
def test_attention_refuses_what_it_cannot_do(change, message):
    with pytest.raises(dd.InputError, match=message):
        attend(*PROBLEM._replace(**change))


@pytest.mark.parametrize(
    ("compiler", "warns"), [("", False), ("no-such-compiler", True), ("c++ -no-such-flag", True)]
)
def test_without_a_compiler_the_kernels_are_off(compiler, warns, monkeypatch, caplog):
    monkeypatch.setenv("CXX", compiler)
    assert not library.is_ready.__wrapped__()
    assert ("no-such" in caplog.text) == warns


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-march=x86-64"])
def test_narrower_vectors(flag):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "-k",
        "precision or other_tokens or same_bits",
    ]
    result = subprocess.run(command, env=os.environ | {"CXX": f"c++ {flag}"}, capture_output=True)
    assert result.returncode == 0, result.stdout.decode()
