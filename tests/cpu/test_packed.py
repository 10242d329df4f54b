"""Packed weights and their matmuls, against float64 NumPy."""

import functools
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.cpu import library
from ddtree_jax.ops.matmul import layout, packed
from ddtree_jax.ops.norm import Norm, normalise, normalise_in_xla
from tests.pallas.conditions import needs_cpu_kernels

FORMS = {
    "int8": layout.quantise,
    "bfloat16": layout.pack,
    "float32": lambda matrix: layout.pack(matrix.astype(np.float32)),
    "int8 in XLA": functools.partial(layout.quantise, in_panels=False),
}
each_form = pytest.mark.parametrize("form", FORMS)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
multiply = jax.jit(packed.multiply, static_argnames=("gated", "dtype"))


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype)


def operands(form, tokens, outputs, inputs, dtype="float32"):
    """With an outlier in each token. The matrix is what the weight stands for, in float64."""
    x = normal(tokens, inputs)
    x[:, 1] *= 30
    matrix = (normal(1, outputs, inputs)[0] * inputs**-0.5).astype(jnp.bfloat16)
    exact = matrix.astype(float) if "float" in form else rounded(matrix, inputs)
    return x.astype(dtype), FORMS[form](matrix), exact


def rounded(rows, group):
    """To 255 levels, in each `group` of columns. A tie must fall as it does in float32."""
    groups = np.split(rows.astype(np.float32), range(group, rows.shape[1], group), axis=1)
    peaks = [np.abs(some).max(1, keepdims=True) for some in groups]
    scales = [peak * np.float32(1 / 127) for peak in peaks]
    return np.hstack(
        [np.rint(g / s) * s.astype(float) for g, s in zip(groups, scales, strict=True)]
    )


def expected(form, x, matrix):
    return (x.astype(float) if "float" in form else rounded(np.asarray(x), 64)) @ matrix.T


@each_form
@each_dtype
@pytest.mark.parametrize("sizes", [(1, 1, 3), (7, 25, 100), (13, 200, 576), (131, 70, 128)])
def test_a_matmul_is_right(form, dtype, sizes):
    if (form, dtype) == ("int8 in XLA", "bfloat16") and jax.__version_info__ < (0, 11):
        pytest.skip("this jax divides by a reciprocal, so these inputs' many ties fall otherwise")
    x, weight, matrix = operands(form, *sizes, dtype)
    np.testing.assert_allclose(multiply(x, weight), expected(form, x, matrix), atol=2e-5)


@pytest.mark.parametrize("form", ["int8", "int8 in XLA"])
def test_the_largest_integers_are_right(form):
    signs = np.sign(normal(20, 128))
    signs[0], signs[1] = 1, -1
    np.testing.assert_allclose(multiply(signs, FORMS[form](signs)), signs @ signs.T, atol=1e-4)


@each_form
def test_zeros_and_nan_are_right(form):
    x, _, matrix = operands(form, 3, 40, 128)
    x[0], x[1, 70], matrix[5] = 0, np.nan, 0
    result = np.asarray(multiply(x, FORMS[form](matrix.astype(jnp.bfloat16))))
    assert not result[0].any()
    assert np.isnan(result[1]).all()
    assert np.isfinite(result[2]).all()
    assert result[2, 5] == 0


@needs_cpu_kernels
@each_dtype
@pytest.mark.parametrize("shape", [(3, 5), (2, 40, 576)])
def test_a_norm_is_right(shape, dtype):
    assert library.is_ready()
    x, norm = normal(*shape, dtype=dtype), Norm(normal(shape[-1], dtype=dtype), 0.1, offset=1.0)
    wide = x.astype(float)
    exact = (
        wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 0.1) * (1 + norm.weight.astype(float))
    )
    for result in (normalise(x, norm), normalise_in_xla(jnp.asarray(x), norm)):
        assert result.dtype == dtype
        np.testing.assert_allclose(
            np.asarray(result, float), exact, {"float32": 1e-6}.get(dtype, 2**-8)
        )


@needs_cpu_kernels
@pytest.mark.parametrize("form", ["int8", "bfloat16"])
@each_dtype
@pytest.mark.parametrize(("outputs", "gated"), [(96, True), (50, True), (41, False)])
def test_the_steps_around_a_matmul_are_right(form, dtype, outputs, gated):
    assert library.is_ready()
    x, weight, matrix = operands(form, 11, outputs, 100, dtype)
    norm = Norm(5 * normal(100), 1e-5, offset=1.0)
    exact = expected(form, np.asarray(normalise(x, norm)), matrix)
    if gated:
        gate, up = np.split(exact, 2, axis=1)
        exact = gate / (1 + np.exp(-gate)) * up
    residual = normal(*exact.shape, dtype=dtype)
    result = multiply(x, weight, norm=norm, gated=gated, residual=residual, dtype=dtype)
    assert result.dtype == dtype
    tolerance = {"rtol": {"float32": 1e-5}.get(dtype, 2**-8), "atol": 1e-4}
    np.testing.assert_allclose(
        np.asarray(result, float), exact + residual.astype(float), **tolerance
    )


@needs_cpu_kernels
@pytest.mark.parametrize("form", ["int8", "bfloat16"])
@each_dtype
def test_a_token_gets_the_same_bits_among_any_others(form, dtype):
    x, weight, _ = operands(form, 140, 96, 200, dtype)
    norm, residual = Norm(normal(200), 1e-5), normal(140, 48)

    @jax.jit
    def run(x, residual):
        some = functools.partial(packed.multiply, weight=weight, norm=norm, gated=True)
        counts = [*range(1, 10), 23]
        return some(x, residual=residual), [some(x[-n:], residual=residual[-n:]) for n in counts]

    whole, parts = jax.device_get(run(x, residual))
    for part in parts:
        np.testing.assert_array_equal(part, whole[-len(part) :])


def test_xla_gives_a_token_the_same_bits_among_any_others():
    x, weight, _ = operands("int8 in XLA", 40, 96, 576)
    whole = np.asarray(multiply(x, weight))
    for count in (1, 7):
        np.testing.assert_array_equal(multiply(x[:count], weight), whole[:count])


@pytest.mark.parametrize("form", ["int8", "bfloat16"])
def test_panels_work_without_the_kernels(form, monkeypatch):
    x, weight, _ = operands(form, 5, 64, 100)
    options = {"norm": Norm(normal(100), 1e-5), "gated": True, "residual": normal(5, 32)}
    ours = multiply(x, weight, **options)
    monkeypatch.setattr(library, "is_ready", lambda: False)
    monkeypatch.setattr(library, "call", None)
    theirs = jax.jit(lambda: packed.multiply(x, weight, **options))()
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@each_form
def test_rows_can_be_looked_up(form):
    _, weight, matrix = operands(form, 2, 70, 100)
    ids = np.array([69, 0, 17, 17, 33])
    np.testing.assert_allclose(weight.matrix(jnp.float32), matrix, rtol=1e-6)
    rows = weight.rows(ids, jnp.float32)
    np.testing.assert_allclose(rows, matrix[ids], rtol=1e-6)


@each_form
def test_a_matmul_can_be_mapped(form):
    x = normal(2, 3, 4, 64)
    matrices = normal(3, 20, 64, dtype="bfloat16")
    weights, stacked = [FORMS[form](matrix) for matrix in matrices], FORMS[form](matrices)
    alone = np.array([[multiply(x[i, j], weights[j]) for j in range(3)] for i in range(2)])
    experts = jax.vmap(jax.vmap(packed.multiply), (0, None))
    np.testing.assert_array_equal(jax.jit(experts)(x, stacked), alone)
    rows = jax.vmap(packed.multiply, (0, None))
    np.testing.assert_array_equal(jax.jit(rows)(x[:, 1], weights[1]), alone[:, 1])
    added = jax.jit(jax.vmap(lambda r: packed.multiply(x[0, 0], weights[0], residual=r)))(alone[0])
    np.testing.assert_allclose(added, alone[0] + alone[0, 0], atol=1e-5)


@each_form
def test_a_matmul_can_be_differentiated(form):
    x, weight, matrix = operands(form, 6, 32, 64)

    def ours(x, norm, residual):
        return packed.multiply(x, weight, norm=norm, gated=True, residual=residual)

    def theirs(x, norm, residual):
        gate, up = jnp.split(normalise_in_xla(x, norm) @ matrix.T, 2, axis=1)
        return residual + jax.nn.silu(gate) * up

    def gradients(run):
        gradient = jax.grad(lambda *given: (run(*given) * normal(6, 16)).sum(), (0, 1, 2))
        return jax.jit(gradient)(x, Norm(normal(64), 1e-5), normal(6, 16))

    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-4), *map(gradients, (ours, theirs))
    )


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("axis", [0, 1])
def test_plain_rows_can_be_split_over_a_mesh(axis):
    x, weight, _ = operands("int8 in XLA", 4, 32, 256)
    mesh = jax.sharding.Mesh(jax.devices()[:4], "model")
    specs = [(jax.P("model"), jax.P("model")), (jax.P(None, "model"), jax.P())][axis]
    values, scales = (jax.NamedSharding(mesh, spec) for spec in specs)
    split = jax.device_put(weight, weight.replace(values=values, scales=scales))
    np.testing.assert_allclose(multiply(x, split), multiply(x, weight), atol=1e-5)


@needs_cpu_kernels
def test_several_threads_and_devices_may_call_at_once():
    x, weight, _ = operands("int8", 20, 512, 512)

    @jax.jit
    def chain(x, weight):
        norm = Norm(jnp.ones(512), 1e-5)
        return jax.lax.fori_loop(0, 200, lambda _, x: packed.multiply(x, weight, norm=norm), x)

    def run(device):
        return np.asarray(chain(*jax.device_put((x, weight), device)))

    alone = run(jax.devices()[0])
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(run, jax.devices()[:2] * 4):
            np.testing.assert_array_equal(result, alone)


@needs_cpu_kernels
@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' states in /proc")
def test_helpers_go_to_sleep():
    def running():
        return sum("State:\tR" in status.read_text() for status in statuses)

    x, weight, _ = operands("int8", 1, 512, 512)
    multiply(x, weight).block_until_ready()
    statuses = list(Path("/proc/self/task").glob("*/status"))
    assert any(time.sleep(0.05) or running() == 1 for _ in range(1000))


def test_an_accelerator_keeps_the_inputs_as_they_are():
    x, weight, matrix = operands("int8 in XLA", 5, 40, 100)
    np.testing.assert_allclose(
        packed.multiply(x, weight, in_integers=False), x @ matrix.T, atol=2e-5
    )


def test_quantising_takes_little_more_memory_than_its_result():
    matrix = normal(4096, 1024, dtype="bfloat16")
    tracemalloc.start()
    layout.quantise(matrix)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.25 * matrix.size


@needs_cpu_kernels
def test_what_the_kernel_would_misread_is_refused():
    x, weight, _ = operands("int8", 2, 33, 64)
    for change in [
        {"x": x[:, 1:]},
        {"gated": True},
        {"residual": normal(2, 32)},
        {"norm": Norm(normal(63), 1e-5)},
        {"weight": weight.replace(outputs=65)},
        {"weight": weight.replace(scales=None)},
        {"chosen": np.zeros(2, np.int32)},
    ]:
        with pytest.raises(dd.InputError):
            packed.multiply(**{"x": x, "weight": weight} | change)
    with pytest.raises(dd.InputError, match="only bfloat16"):
        layout.pack(x.astype(np.float16))
