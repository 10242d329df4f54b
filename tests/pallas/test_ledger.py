"""A small ledger: compiled for an absent H100, a round has no copy and no wait for the host."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest

import ddtree_jax as dd
from ddtree_jax.layers import attention
from ddtree_jax.layers.weights.weight import Dense
from ddtree_jax.ops.attention import xla
from ddtree_jax.ops.mesh import DATA, MODEL
from ddtree_jax.pallas import gpus
from eval.gpu import ledger, models
from eval.gpu.absent import absent_device
from eval.gpu.jobs import matmuls, variants
from eval.gpu.ledger_costs import RATES, total
from tests.pallas.conditions import needs_compiler

pytestmark = [pytest.mark.slow, needs_compiler]

# Just large enough for each weight and cache to count.
SIZES = {"vocab_size": 16_384, "hidden_size": 1024, "intermediate_size": 1024}
SMALL = models.QWEN3_8B | SIZES
EXPERTS = models.MODELS["Qwen3-30B-A3B"] | SIZES | {"num_experts": 16}
HYBRID = models.MODELS["Qwen3.6-27B"] | SIZES | models.NVFP4
DEEP = SIZES | {"num_hidden_layers": 2, "max_position_embeddings": 131_072}
LATENT = DEEP | {"model_type": "deepseek_v3", "num_attention_heads": 16}
WINDOWED = DEEP | {"model_type": "gpt_oss", "num_experts": 16, "num_experts_per_tok": 4}
CASES = {
    "round": ledger.Case(SMALL, "sm90", "sampled", budget=3, drafter_layers=1),
    "sized": ledger.Case(SMALL, "sm90", budget=7, drafter_layers=1, rows=4, tokens=16),
    "xla": ledger.Case(SMALL, "xla", budget=0, paged=False),
    "xla in pages": ledger.Case(SMALL, "xla", budget=0),
    "experts": ledger.Case(EXPERTS, "sm90", budget=15, drafter_layers=1),
    "hybrid": ledger.Case(HYBRID, "sm90", budget=15, drafter_layers=1),
    "latent": ledger.Case(LATENT, "sm120", budget=15, drafter_layers=1),
    "window": ledger.Case(WINDOWED | {"head_dim": 128}, "sm90", budget=15, drafter_layers=1),
    "fitted": ledger.Case(
        SMALL, "xla", "sampled", "noise-aware", 15, drafter_layers=5, paged=False
    ),
}


def counted(device, name):
    if name == "planted":
        return with_faults(device)
    if name in ("variants", "chain"):
        return {"variants": variants_that_act, "chain": matmuls_in_a_chain}[name](device)
    compiled = ledger.compile_round(device, CASES[name], depth=1)
    costs = total(compiled.launches, compiled.load, RATES["H100"])
    faults = [[x.kind, x.written, x.origin] for x in compiled.faults]
    kernels = [x.origin.split("/")[-2] for x in compiled.launches if "/verify/layer" in x.origin]
    counts = {"graphs": compiled.graphs, "sorts": costs.sorts, "read": costs.read}
    return {"faults": faults, "layer": [x for x in kernels if "_" in x and "(" not in x], **counts}


def with_faults(device):
    """Attention loops over chunks that it copies, and each matmul writes its weight out again."""

    def in_xla(self, x):
        x, values = jax.lax.optimization_barrier((x, self.values))
        return self.matmul(x, jax.lax.optimization_barrier(values * 2))

    def attend(query, own, context, mask, **_):
        return xla.xla_attention(query, own, context, mask.replace(finite=False))

    jax.clear_caches()
    with (
        mock.patch.object(xla, "_MOST_BYTES_AT_ONCE", 0),
        mock.patch.object(attention, "tree_attention", attend),
        mock.patch.object(Dense, "in_xla", in_xla),
        mock.patch.object(Dense, "tested_kernel", return_value=None),
    ):
        return counted(device, "xla")


def variants_that_act(device):
    """For `make gpu-check`: whether each patch changes the program that it is meant to."""
    mesh = jax.sharding.Mesh([[device]], (DATA, MODEL))
    wide = {"hidden_size": 128, "intermediate_size": 128}
    target, drafter = models.abstract_pair(models.TINY | wide, mesh, "sm90")

    def program(budget, shape, exact_drafter=False):
        drafting = drafter if exact_drafter else models.as_run(target, drafter)
        pair = (target, drafting if budget else None)
        state = models.abstract_state(*pair, context=16)
        with jax.default_device(device):
            rounds = functools.partial(dd.run, shape=models.shape_of(shape, budget))
            return str(jax.jit(rounds).trace(*pair, state).jaxpr)

    def acts(variant):
        with variant.without():
            patched = program(variant.budgets[0], variant.shape, **variant.absent)
        return patched != usual(variant.budgets[0], variant.shape)

    usual = functools.cache(program)
    assert program(0, "best-first") == usual(0, "best-first")
    return {name: acts(variant) for name, variant in variants.VARIANTS.items()}


def matmuls_in_a_chain(device):
    """For `make gpu-check`, which divides the chain's time by its three links."""
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
    x = jax.ShapeDtypeStruct((256, 256), "bfloat16", sharding=sharding)
    chain = jax.jit(functools.partial(matmuls.chain, Dense.in_xla, 3))
    with jax.default_device(device):
        text = chain.lower([Dense(x)], x).compile({"xla_gpu_enable_triton_gemm": False}).as_text()
    return text.count('custom_call_target="__cublas')


def run_absent(*names):
    """In a new process: the first architecture that a process compiles for sticks."""
    done = subprocess.run(
        [sys.executable, "-m", __name__, *names],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return dict(zip(names, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.fixture(scope="module")
def found():
    return run_absent("round", "sized", "xla", "planted")


@pytest.mark.parametrize("name", ["round", "sized", "xla"])
def test_a_round_is_one_graph_with_no_copy_wait_or_sort(found, name):
    assert (found[name]["faults"], found[name]["sorts"], found[name]["graphs"]) == ([], 0, 1)


def test_a_layer_is_six_kernels(found):
    attention = ["matmul_bfloat16", "tree_attention_sm90", "tree_attention_merge"]
    assert found["round"]["layer"] == attention + ["matmul_bfloat16"] * 3


@pytest.mark.exhaustive
def test_xlas_attention_gathers_the_pages_of_a_row_and_copies_nothing_else():
    [(_, written, _)] = run_absent("xla in pages")["xla in pages"]["faults"]
    assert written == 2 * 8 * 16_384 * 128 * 2  # keys and values, up to the capacity


def test_a_plain_step_reads_little_but_its_weights_and_cache(found):
    weights = 2 * 1024 * (16_384 + 3 * 1024 + (2 * 32 + 2 * 8) * 128)
    cache = 2 * 2 * 8 * 16_384 * 128
    assert weights + cache < found["xla"]["read"] < 1.25 * (weights + cache)


def test_planted_copies_and_a_planted_wait_are_caught(found):
    faults = found["planted"]["faults"]
    assert [kind for kind, *_ in faults].count("wait") == 1
    assert 2 * 16_384 * 1024 in [written for _, written, _ in faults]  # the head
    in_the_inner_loop = [written for _, written, at in faults if at.count("while/body") == 2]
    assert sum(in_the_inner_loop) == 2 * 2 * 8 * 4096 * 128  # a chunk of keys and of values


@pytest.mark.exhaustive
def test_each_variant_can_be_patched_out_of_a_program_for_a_gpu():
    assert run_absent("variants")["variants"] == dict.fromkeys(variants.VARIANTS, True)


@pytest.mark.exhaustive
def test_xla_keeps_every_matmul_of_a_timed_chain():
    assert run_absent("chain")["chain"] == 3


@pytest.mark.exhaustive
def test_other_models_and_shapes_have_no_copy_or_wait():
    names = ("experts", "hybrid", "latent", "window", "fitted")
    found = run_absent(*names)
    assert {name: found[name]["faults"] for name in names} == {name: [] for name in names}
    assert (found["hybrid"]["graphs"], found["fitted"]["graphs"]) == (1, 1)


if __name__ == "__main__":
    absent = absent_device(gpus.H100)
    for case in sys.argv[1:]:
        print(json.dumps(counted(absent, case)), flush=True)
