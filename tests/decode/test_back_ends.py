"""The round has a derivative on the CPU kernels, and lowers for a TPU."""

import functools
import re

import jax
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.layers import conversion
from ddtree_jax.ops import backend
from tests import cases
from tests.pallas.conditions import needs_cpu_kernels

pytestmark = pytest.mark.slow

CASE = "llama3-rope-two-stops"


def gradients(target, drafter):
    """Of a draft's logits by the drafter's weights, and of the target's logits by its norm."""
    state = cases.prefill(target, drafter, dd.new_state(target, drafter, cases.prompts(CASE)[:1]))

    def of_drafter(drafter):
        return dd.draft(target, drafter, state).logits[..., 7].sum()

    def of_target(norm):
        first = target.layers[0].replace(mixer_norm=norm)
        changed = target.replace(layers=(first, *target.layers[1:]))
        tree = dd.build(dd.Chain(2), dd.draft(target, drafter, state))
        return changed.logits(dd.verify(changed, state, tree).forward.outputs[-1])[..., 7].sum()

    by_drafter = jax.jit(jax.grad(of_drafter))(drafter).layers[0].mixer_norm.weight
    return by_drafter, jax.jit(jax.grad(of_target))(target.layers[0].mixer_norm).weight


@needs_cpu_kernels
def test_draft_and_verify_have_xlas_derivatives_on_the_cpu_kernels(monkeypatch):
    wanted = gradients(*cases.pair(CASE))
    monkeypatch.setattr(conversion, "is_large", lambda _: True)
    target, drafter = cases.pair.__wrapped__(CASE)
    assert (target.backend, target.attention) == (backend.CPU_KERNELS, "cpu")
    for found, expected in zip(gradients(target, drafter), wanted, strict=True):
        assert np.abs(expected).max() > 1e-3
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("case", ["qwen3", "qwen3-moe"])
def test_the_decode_loop_lowers_for_a_tpu_with_no_kernel_of_ours(case, monkeypatch):
    monkeypatch.setattr(backend, "XLA_ON_CPU", backend.XLA)
    target, drafter = cases.pair.__wrapped__(case, dtype="bfloat16")
    state = dd.new_state(target, drafter, [dd.Request([1, 2], temperature=1.0, top_p=0.9)])
    run = jax.jit(functools.partial(dd.run, shape=dd.BestFirst(7)))
    exported = jax.export.export(run, platforms=["tpu"])(target, drafter, state)
    calls = set(re.findall(r'custom_call @"?([\w.]+)', exported.mlir_module()))
    assert (exported.platforms, calls - {"Sharding", "mhlo.topk"}) == (("tpu",), set())
