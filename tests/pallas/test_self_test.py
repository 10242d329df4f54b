"""The self-test is a kernel's only guard on a user's GPU, so it must notice what could go wrong."""

import functools
import itertools

import jax
import jax.numpy as jnp
import pytest

from ddtree_jax.ops.attention import choice, measure
from ddtree_jax.ops.attention.xla import xla_attention
from ddtree_jax.ops.self_tests import MOST_ERROR
from ddtree_jax.pallas.gpus import B200, H100, RTX_PRO_6000
from ddtree_jax.pallas.schedule import _Run
from ddtree_jax.pallas.tiling import Sizes, choose_tiling
from ddtree_jax.pallas.worker import call_in_worker
from tests.pallas.conditions import needs_kernels, needs_no_gpu

pytestmark = [pytest.mark.slow, needs_kernels]
TINY = Sizes(2, 2, 1, 3, 128, 64)


@pytest.mark.parametrize(
    ("kernel", "gpu"), [("sm90", H100), ("sm120", H100), ("sm100", B200), ("sm120", RTX_PRO_6000)]
)
def test_it_turns_the_rings_of_every_tile_that_decoding_can_meet(kernel, gpu):
    heads = [(28, 4, 128), (16, 16, 64), (24, 4, 256)]

    def tile(shape):
        return choose_tiling(kernel, shape, gpu)._replace(splits=1)

    met = itertools.product(heads, (1, 7, 256), range(1, 300))
    checked = choice._checked_shapes(heads)
    assert {tile(Sizes(rows, q, kv, nodes, 512, size)) for (q, kv, size), rows, nodes in met} == {
        tile(shape) for shape in checked
    }
    assert all(s.window > 4 * tile(s).stages * tile(s).keys for s in checked)


@pytest.mark.parametrize("fault", [None, "forgets its own nodes", "varies"])
def test_it_times_only_a_right_and_steady_answer(monkeypatch, fault):
    from ddtree_jax.ops.attention import kernel_check

    calls = itertools.count()

    def stand_in(query, own, context, mask, kernel, tiling=None):
        bits = mask.bits * (fault != "forgets its own nodes")
        output = xla_attention(query, own, context, mask.replace(bits=bits))
        if fault != "varies":
            return output
        turn = jax.experimental.io_callback(lambda: next(calls) % 2 == 0, jnp.bool_(True))
        return jnp.where(turn, output, output * 1.01)

    monkeypatch.setattr(kernel_check, "run_kernel", stand_in)
    monkeypatch.setattr(measure, "_MOST_LAYERS", 2)
    monkeypatch.setattr(measure, "_LEAST_LINKS", 2)
    result = kernel_check.try_kernel("sm120", [TINY], [], "bfloat16")
    assert (result["error"] > MOST_ERROR) == (fault == "forgets its own nodes")
    assert result["repeatable"] == (fault != "varies")
    assert ("seconds" in result) == (fault is None)


def test_xla_is_timed_on_the_operands_that_a_model_gives_it(monkeypatch):
    """With NaN in the dead slots, it would pay for a pass over the KV cache that hides them."""
    monkeypatch.setattr(measure, "stopwatch", lambda *arguments: arguments)
    operands = measure.random_operands(TINY, "bfloat16", [9, 0])
    _, query, (own, context), mask = measure.stopwatch_of(xla_attention, operands)
    assert mask.finite
    assert measure.relative_error(xla_attention(query, own, context, mask), operands) < 0.01


def errors_with_a_fault_in_the_steady_state():
    """For the worker. Once a ring has turned twice, the loader fetches one block for ever."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from ddtree_jax.ops.attention import kernel_check
    from ddtree_jax.pallas import launch

    shape, offset = Sizes(1, 1, 1, 1, 1280, 64), _Run.offset
    tilings, operands = (
        list(kernel_check._tilings("sm90", shape)),
        kernel_check._operands(shape, "bfloat16"),
    )
    attend = functools.partial(
        launch.kernel_attention,
        architecture=launch.ARCHITECTURES["sm90"],
        interpret=plgpu.InterpretGPUParams(),
    )
    turned = 2 * tilings[0].stages
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel_check, "_REPEATS", 1)
        patch.setattr(_Run, "offset", lambda self, step: offset(self, jnp.minimum(step, turned)))
        checks = (jax.jit(functools.partial(attend, tiling=tiling)) for tiling in tilings)
        return [kernel_check._check(check, operands)[0] for check in checks]


@needs_no_gpu
def test_it_catches_a_fault_that_only_the_steady_state_shows():
    split, whole = call_in_worker(errors_with_a_fault_in_the_steady_state)
    assert split < MOST_ERROR < whole
