"""The C++ matmul on stacks of experts, and on FP8 and 4-bit codes, against float64 NumPy."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from ddtree_jax.cpu import library
from ddtree_jax.layers.weights.weight import gather
from ddtree_jax.ops.matmul import layout, packed
from tests.cpu.test_packed import FORMS, multiply, normal
from tests.pallas.conditions import needs_cpu_kernels

pytestmark = needs_cpu_kernels

each_coding = pytest.mark.parametrize("coding", layout.CODINGS)


def coded(coding, shape, group, dtype="float32", factors=False):
    """A weight of random codes, and the matrix that ml_dtypes reads in them."""
    random = np.random.default_rng(shape)
    if coding == "fp8":
        codes = stored = random.integers(256, size=shape, dtype=np.uint8)
        codes[codes & 127 == 127] = 0  # These are NaN.
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(float)
    else:
        codes = random.integers(16, size=shape, dtype=np.uint8)
        stored = codes[..., ::2] | codes[..., 1::2] << 4
        values = codes - 8.0 if coding == "int4" else codes.view(ml_dtypes.float4_e2m1fn)
    scales = normal(*shape[:-1], -(-shape[-1] // group), dtype=dtype)
    matrix = values.astype(float) * scales.astype(float).repeat(group, -1)[..., : shape[-1]]
    groups = layout.Groups(scales, group, coding)
    like = layout.describe(shape, jnp.uint8, groups=groups, has_scales=factors)
    weight = like.replace(
        values=layout.to_panels(stored, like.values),
        groups=groups.replace(scales=layout.to_panels(scales, like.groups.scales)),
        scales=normal(*like.scales.shape) if factors else None,
    )
    return weight, matrix * weight.scales[..., : shape[-2], None] if factors else matrix


def test_every_fp8_code_is_right():
    codes = np.delete(np.arange(256, dtype=np.uint8), [127, 255])[:, None].repeat(4, 1)
    weight, _ = coded("fp8", codes.shape, 4)
    ones = weight.groups.replace(scales=np.ones_like(weight.groups.scales))
    weight = weight.replace(values=layout.to_panels(codes, weight.values), groups=ones)
    wanted = codes.T.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(multiply(np.eye(4, dtype=np.float32), weight), wanted)


@each_coding
@pytest.mark.parametrize(
    ("tokens", "shape", "group", "options"),
    [
        (1, (70, 256), 16, {"dtype": "bfloat16", "factors": True}),
        (7, (25, 104), 24, {}),
        (131, (64, 200), 128, {}),
    ],
)
def test_a_matmul_with_codes_is_right(coding, tokens, shape, group, options):
    (weight, matrix), x = coded(coding, shape, group, **options), normal(tokens, shape[1])
    wanted, result = x @ matrix.T, np.asarray(multiply(x, weight))
    np.testing.assert_allclose(result, wanted, atol=2e-6 * np.abs(wanted).max())
    np.testing.assert_allclose(weight.rows(np.array([17, 3]), "float32"), matrix[[17, 3]], 1e-6)
    np.testing.assert_array_equal(multiply(x[-1:], weight), result[-1:])


def stack_in(form, shape):
    if form in layout.CODINGS:
        return coded(form, shape, 32, factors=True)[0]
    return FORMS[form](normal(*shape, dtype="bfloat16"))


@pytest.mark.parametrize("form", ["int8", "bfloat16", "fp4"])
@pytest.mark.parametrize(("tokens", "inputs_of_a_token"), [(1, 1), (9, 3), (300, 1)])
def test_a_token_gets_the_same_bits_from_its_expert_in_a_stack(form, tokens, inputs_of_a_token):
    stack, x = stack_in(form, (5, 64, 96)), normal(tokens, inputs_of_a_token, 96)
    chosen = np.random.default_rng(0).choice([-1, 0, 1, 4, 4, 4], (tokens, 3))
    result = np.asarray(multiply(x, stack, chosen=chosen, gated=True))
    for number in (0, 1, 4):
        alone = multiply(x, jax.tree.map(lambda each, n=number: each[n], stack), gated=True)
        wanted = np.broadcast_to(alone, result.shape)
        np.testing.assert_array_equal(result[chosen == number], wanted[chosen == number])


@pytest.mark.parametrize("form", ["bfloat16", "int4"])
def test_a_stack_can_be_differentiated_and_works_without_the_kernels(form, monkeypatch):
    stack, x, chosen = stack_in(form, (3, 20, 64)), normal(4, 1, 64), np.int32([[2, 0]] * 4)

    def ours(x):
        return (packed.multiply(x, stack, chosen=chosen) ** 2).sum()

    def theirs(x):
        return (jnp.einsum("ti,tkoi->tko", x[:, 0], stack.matrix("float32")[chosen]) ** 2).sum()

    wanted = jax.grad(theirs)(x)
    np.testing.assert_allclose(jax.jit(jax.grad(ours))(x), wanted, atol=1e-5 * wanted.max())
    monkeypatch.setattr(library, "is_ready", lambda: False)
    np.testing.assert_allclose(jax.jit(ours)(x), theirs(x), 1e-5)


def test_a_loop_over_fp8_experts_widens_only_the_one_that_it_reads():
    def total(stacked, numbers):
        return jax.lax.map(lambda n: gather(stacked, n).astype(jnp.float32).sum(), numbers)

    stacked, numbers = normal(64, 128, 128).astype(jnp.float8_e4m3fn), jnp.array([5, 63, 0])
    compiled = jax.jit(total).lower(stacked, numbers).compile()
    wanted = np.asarray(stacked).astype(float)[[5, 63, 0]].sum((1, 2))
    np.testing.assert_allclose(compiled(stacked, numbers), wanted, rtol=1e-5)
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * stacked.nbytes
