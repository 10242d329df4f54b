"""Real decoding through each kernel."""

import json

import pytest

import ddtree_jax as dd
from tests.pallas.conditions import EACH_KERNEL, GPU, QWEN3, needs_kernel, slow_without_gpu

pytestmark = pytest.mark.slow

DTYPE = "bfloat16" if GPU else "float32"


# The test of `make gpu-check` runs the loop through sm90.
@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param("sm100", marks=needs_kernel("sm100")),
        pytest.param("sm90", marks=[needs_kernel("sm90"), slow_without_gpu]),
        pytest.param("sm120", marks=[needs_kernel("sm120"), slow_without_gpu]),
    ],
)
def test_the_first_rounds_of_a_conformance_case(kernel):
    """`predicted` depends on the drafter's attention, and on the target's through its features."""
    target = dd.load_target(QWEN3 / "target", dtype=DTYPE)
    drafter = dd.load_drafter(QWEN3 / "drafter", target)
    prompt = json.loads((QWEN3 / "prompts.jsonl").read_text().splitlines()[0])["input_ids"]
    expected = json.loads((QWEN3 / "expected.json").read_text())["rows"][0]
    tree = dd.BestFirst(budget=63)
    [reply] = dd.generate(target, drafter, [prompt], tree=tree, attention=kernel, max_new_tokens=5)
    assert reply.attention == kernel
    assert list(reply.token_ids) == expected["token_ids"][:5]
    assert list(reply.rounds) == expected["rounds"]["tree:63"][:2]
    wanted = expected["predicted"]["tree:63"][:2]
    assert list(reply.predicted) == pytest.approx(wanted, abs=2e-3 if DTYPE == "float32" else 0.1)


@pytest.mark.hub
@pytest.mark.parametrize("kernel", EACH_KERNEL)
@slow_without_gpu
def test_smollm2_decodes_as_with_xla(kernel):
    target = dd.load_target(dtype=DTYPE)
    prompts = ["What is the capital of France?"]
    [ours], [theirs] = (
        dd.generate(target, None, prompts, attention=name, max_new_tokens=3)
        for name in (kernel, "xla")
    )
    assert (ours.attention, ours.token_ids) == (kernel, theirs.token_ids)
