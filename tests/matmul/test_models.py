"""Models whose matmuls go through the interpreted kernel, against the same ones through XLA."""

import dataclasses
import json
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import ddtree_jax as dd
from ddtree_jax.drafters.dflash import format_1
from ddtree_jax.drafters.tree_choice import for_drafting, is_quantised
from ddtree_jax.layers import conversion
from ddtree_jax.layers.experts import Experts
from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.skeleton import Scope, abstract, initialise
from ddtree_jax.layers.weights import kernel_check
from ddtree_jax.layers.weights.weight import Chosen
from ddtree_jax.ops import backend, self_tests
from ddtree_jax.ops.matmul import gpu_kernel
from ddtree_jax.ops.mesh import make_mesh
from ddtree_jax.pallas import gpus
from ddtree_jax.targets.qwen3_moe import qwen_experts
from ddtree_jax.targets.registry import declare_target
from eval.gpu import models
from tests import cases
from tests.pallas.conditions import needs_kernels, needs_no_gpu

pytestmark = [pytest.mark.slow, needs_kernels, needs_no_gpu]

CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 16,
    "hidden_size": 256,
    "intermediate_size": 512,
    "moe_intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
}


def compressed(layout, kind, size):
    group = {"weights": {"type": kind, "num_bits": 4, "group_size": size}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}}


SCHEMES = {
    "nvfp4": {"quant_algo": "NVFP4"},
    "block-fp8": {"quant_algo": "FP8_PB_WO"},
    "fp8": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    "int4": compressed("pack-quantized", "int", 64),
    "mxfp4": compressed("mxfp4-pack-quantized", "float", 32),
}


def as_backend(patch, **changes):
    changed = dataclasses.replace(backend.XLA_ON_CPU, quantises_inputs=False, **changes)
    for name in ("XLA_ON_CPU", "CPU_KERNELS"):
        patch.setattr(backend, name, changed)


def interpreted(mesh):
    return gpu_kernel.Kernel(
        make_mesh(mesh), gpus.H100._replace(multiprocessors=2), interpreted=True
    )


def write_checkpoint(folder, format):
    tensors, rng = {}, np.random.default_rng(0)
    for seed, tensor in enumerate(declare_target(CONFIG, Scope(make_mesh())).names.declared):
        name, shape = tensor.name, tensor.shape
        if ".experts." in name:  # Checkpoints that are packed store each expert apart.
            parts = ["down"] if "down" in name else [("gate", "up")[seed % 2]]
            stem = name.rpartition(".")[0]
            names = [f"{stem}.{i}.{part}_proj.weight" for i in range(shape[0]) for part in parts]
            shape = shape[1:]
        else:
            names = [name]
        for number, name in enumerate(names):
            if "_proj" not in name or format not in SCHEMES:
                values = rng.standard_normal(shape) * shape[-1] ** -0.5 + (len(shape) == 1)
                tensors[name] = values.astype(jnp.bfloat16)
                continue
            weight = jax.device_get(kernel_check.random_weight(format, shape, 8 * seed + number))
            codes = name + "_packed" * (format in ("int4", "mxfp4"))
            tensors[codes], tensors[name + "_scale"] = weight.codes, weight.scales
            if format == "nvfp4":
                tensors[name + "_scale_2"] = np.asarray(weight.factor * rng.uniform(1, 3), "f")
            elif format == "block-fp8":
                tensors[name + "_scale"] = weight.scales[::128, : shape[1] // 128].copy()
            elif format in ("int4", "mxfp4"):  # In groups of 64 and 32: half as many as they hold.
                tensors[name + "_scale"] = weight.scales[:, ::2].copy()
    scheme = {"quantization_config": SCHEMES[format]} if format in SCHEMES else {}
    (folder / "config.json").write_text(json.dumps(CONFIG | scheme))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("format", "mesh", "kernels"),
    [
        *[(name, (1, 1), 5) for name in SCHEMES],
        ("int8", (1, 1), 5),
        ("bfloat16", (2, 2), 3),
        ("nvfp4", (2, 2), 7),
        ("block-fp8", (1, 2), 7),
        ("int8", (1, 2), 8),
        ("int4", (1, 2), 7),
        ("mxfp4", (1, 2), 7),
    ],
)
def test_a_target_gives_the_logits_that_xla_does(format, mesh, kernels, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, format)
    settings = {"dtype": "bfloat16", "mesh": mesh, "weights": "int8" if format == "int8" else None}
    as_backend(monkeypatch)
    plain = dd.load_target(tmp_path, **settings)
    as_backend(monkeypatch, kernel=interpreted(mesh))
    target = dd.load_target(tmp_path, **settings)
    tokens = np.arange(10).reshape(2, 5)
    assert str(jax.make_jaxpr(cases.forward)(target, tokens)).count("pure_callback") == kernels
    found, expected = (np.asarray(cases.forward(each, tokens)[0]) for each in (target, plain))
    np.testing.assert_allclose(found, expected, atol=0.03 * np.abs(expected).max())
    assert target.identity() == plain.identity()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("mesh", "columns"), [((1, 1), [2, 4]), ((1, 2), [4, 8])])
def test_spare_scales_change_no_matrix_and_no_digest(mesh, columns, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "block-fp8")
    as_backend(monkeypatch)
    targets = [dd.load_target(tmp_path, mesh=mesh)]
    as_backend(monkeypatch, kernel=interpreted(mesh))
    targets.append(dd.load_target(tmp_path, mesh=mesh))
    mlps = [each.layers[0].mlp.experts for each in targets]
    weights = [(mlp.gate_and_up.whole or mlp.down).weight for mlp in mlps]
    assert [weight.scales.shape[-1] for weight in weights] == columns
    firsts = (jax.tree.map(lambda x: x[0], weight) for weight in weights)
    np.testing.assert_array_equal(*(weight.matrix("f") for weight in firsts))
    assert len({format_1.digest_of(format_1._arrays(each)) for each in targets}) == 1


@pytest.mark.exhaustive
def test_stacked_mxfp4_experts_may_end_inside_a_step(tmp_path, monkeypatch):
    sizes = {"model_type": "gpt_oss", "hidden_size": 288, "intermediate_size": 352, "head_dim": 8}
    config = {key: x for key, x in CONFIG.items() if "moe" not in key} | sizes
    config |= {"quantization_config": {"quant_method": "mxfp4"}}
    tensors, rng = {}, np.random.default_rng(0)
    outline = declare_target(config, Scope(make_mesh()))
    shapes = jax.eval_shape(outline.names.published, abstract(outline, outline.mesh, "f"))
    for name, like in shapes.items():
        if like.dtype == np.uint8:
            low, high = (119, 123) if name.endswith("scales") else (0, 256)
            tensors[name] = rng.integers(low, high, like.shape, np.uint8)
        else:
            tensors[name] = rng.standard_normal(like.shape, "f") * 0.05 + ("norm" in name)
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    as_backend(monkeypatch)
    plain = dd.load_target(tmp_path, dtype="bfloat16")
    as_backend(monkeypatch, kernel=interpreted((1, 1)))
    target = dd.load_target(tmp_path, dtype="bfloat16")
    tokens = np.arange(5)[None]
    assert str(jax.make_jaxpr(cases.forward)(target, tokens)).count("pure_callback") == 2
    found, expected = (np.asarray(cases.forward(each, tokens)[0]) for each in (target, plain))
    np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())
    assert target.identity() == plain.identity()
    # XLA reads the same arrays, as it must for a derivative or after a failed self-test.
    ours, theirs = (each.layers[0].mlp.experts.down.weight for each in (target, plain))
    assert ours.codes.shape[-1] > theirs.codes.shape[-1]
    ours, theirs = (jax.tree.map(lambda x: x[1], w).matrix("f") for w in (ours, theirs))
    np.testing.assert_array_equal(ours, theirs)


def experts_and_inputs(tokens, dtype):
    mesh = make_mesh()
    layer = initialise(qwen_experts(Scope(mesh), 64, 64, 6, 2, True), 0, mesh, dtype)
    return layer, kernel_check.random_inputs(tokens, 64).astype(dtype)[None, None]


def one_expert_at_a_time(layer, x):
    best, chosen = jax.lax.top_k(layer.router.scorer.in_float32(x), 2)
    gate, up, down = (w.astype("f") for w in jax.tree.leaves(layer.experts))
    shares = (jax.nn.softmax(best)[..., None] * jax.nn.one_hot(chosen, 6)).sum(-2)
    return sum(
        shares[..., i, None] * (jax.nn.silu(x @ gate[i].T) * (x @ up[i].T) @ down[i].T)
        for i in range(6)
    )


@pytest.mark.parametrize("tokens", [2, 20])
def test_xla_can_run_every_expert_and_copy_none(tokens, monkeypatch):
    as_backend(monkeypatch, tokens_for_every_expert=20)
    layer, x = experts_and_inputs(tokens, jnp.float32)
    program = jax.jit(lambda layer, x: layer(x))
    one_expert = "64,64]"  # No array but the stacks themselves ends in an expert's shape.
    shapes = re.findall(r"f32\[([\d,]*)" + one_expert, str(jax.make_jaxpr(program)(layer, x)))
    assert set(shapes) == {"6,"}
    np.testing.assert_allclose(program(layer, x), one_expert_at_a_time(layer, x), atol=1e-5)


@pytest.mark.parametrize("tokens", [3, pytest.param(40, marks=pytest.mark.exhaustive)])
def test_experts_in_the_kernel_can_be_differentiated(tokens, monkeypatch):
    as_backend(monkeypatch, kernel=interpreted((1, 1)))
    layer, x = experts_and_inputs(tokens, jnp.bfloat16)

    def with_gradients(function):
        def loss(layer, x):
            y = function(layer, x).astype("f")
            return jnp.square(y).sum(), y

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))

    program = with_gradients(Experts.__call__)
    assert "pure_callback" in str(jax.make_jaxpr(Experts.__call__)(layer, x))
    found, expected = program(layer, x), with_gradients(one_expert_at_a_time)(layer, x)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        ours, theirs = np.asarray(ours, "f"), np.asarray(theirs, "f")
        np.testing.assert_allclose(ours, theirs, atol=0.04 * np.abs(theirs).max())


def test_a_kernel_that_fails_its_self_test_gives_way_to_xla(monkeypatch, caplog):
    monkeypatch.setattr(self_tests, "run", lambda *_, **__: {"error": 0.5, "repeatable": True})
    kernel = dataclasses.replace(interpreted((1, 1)), needs_self_test=True)
    linear = Linear(kernel_check.random_weight("nvfp4", (8, 256)).replace(kernel=kernel))
    with caplog.at_level(logging.WARNING):
        programs = [
            jax.make_jaxpr(linear.__call__)(kernel_check.random_inputs(n, 256)) for n in (1, 2)
        ]
    assert "pure_callback" not in str(programs)
    assert caplog.text.count("the nvfp4 matmul kernel gave a wrong answer") == 1


@pytest.mark.parametrize(
    ("shape", "dtype"), [((12, 256), "bfloat16"), ((8, 128), "bfloat16"), ((8, 256), "float32")]
)
def test_what_the_kernel_cannot_take_goes_to_xla(shape, dtype):
    weight = kernel_check.random_weight("nvfp4", shape).replace(kernel=interpreted((1, 1)))
    x = kernel_check.random_inputs(1, shape[1]).astype(dtype)
    assert "pure_callback" not in str(jax.make_jaxpr(weight.multiply)(x))
    assert kernel_check.relative_error(weight.multiply(x), weight, x) < 0.01


@pytest.mark.parametrize(("most_tokens", "uses_kernel"), [(0, False), (2, False), (256, True)])
def test_a_matrix_takes_the_kernel_only_where_its_self_test_was_faster(
    most_tokens, uses_kernel, monkeypatch
):
    result = {"error": 0, "repeatable": True, "most_tokens": most_tokens, "overlap": False}
    monkeypatch.setattr(self_tests, "passed_result", lambda *_: result)
    kernel = dataclasses.replace(interpreted((1, 1)), needs_self_test=True)
    stack = kernel_check.random_weight("bfloat16", (2, 8, 64)).replace(kernel=kernel)
    x = kernel_check.random_inputs(16, 64)
    single, experts = jax.tree.map(lambda x: x[0], stack), Chosen(stack, jnp.array([1]))
    assert ("pure_callback" in str(jax.make_jaxpr(single.multiply)(x))) == uses_kernel
    assert "pure_callback" in str(jax.make_jaxpr(experts.multiply)(x))


DENSE = models.TINY | {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}


def as_on_a_gpu(patch, config=DENSE):
    as_backend(patch, kernel=interpreted((1, 1)), joins_heads=True)
    return models.random_pair(config)


def test_a_dense_layer_is_four_kernels_and_gives_the_logits_that_xla_does(monkeypatch):
    as_backend(monkeypatch)
    (plain, _), (target, _) = models.random_pair(DENSE), as_on_a_gpu(monkeypatch)
    tokens = np.arange(6).reshape(2, 3)
    program = str(jax.make_jaxpr(cases.forward)(target, tokens))
    assert program.count("pure_callback") == 4 + 1  # and the head
    assert (program.count("rsqrt"), program.count("logistic")) == (1, 0)  # only the final norm
    found, expected = (np.asarray(cases.forward(each, tokens)[0]) for each in (target, plain))
    np.testing.assert_allclose(found, expected, atol=0.03 * np.abs(expected).max())


@pytest.mark.parametrize("shortlist", [False, True])
def test_a_drafter_runs_in_int8_with_fused_projections(shortlist, monkeypatch):
    target, drafter = as_on_a_gpu(monkeypatch)
    light = for_drafting(target, drafter, shortlist)
    matrices = [x for x in jax.tree.leaves(light) if x.ndim == 2]
    assert [x.dtype for x in matrices] == [jnp.int8] * (1 + 4 + 1)  # fc, one layer and the head
    assert light.draft_head.size == (24 if shortlist else 128)
    joined, parts = (each.layers[0].mlp.gate_and_up.parts for each in (light, drafter))
    exact = np.concatenate([part.weight.matrix("f") for part in parts])
    np.testing.assert_allclose(joined[0].weight.matrix("f"), exact, atol=np.abs(exact).max() / 250)
    assert not is_quantised(target, drafter.replace(exact=True))


@pytest.mark.parametrize(("step", "gains"), [(1.0, True), (3.0, False)])
def test_a_drafter_stays_in_bfloat16_unless_int8_was_faster(step, gains, monkeypatch):
    results = {
        "int8 matmul": {"most_tokens": 256, "step": step},
        "bfloat16 matmul": {"step": 4.0, "xla_step": 2.0},
    }
    monkeypatch.setattr(conversion, "passed_result", lambda test, _: results[test.subject])
    kernel = dataclasses.replace(interpreted((1, 1)), needs_self_test=True)
    cuda = dataclasses.replace(backend.CUDA, kernel=kernel)
    assert conversion.gains_from_int8(cuda, jnp.bfloat16) == gains
    assert not conversion.gains_from_int8(cuda, jnp.float32)


@pytest.mark.exhaustive
def test_the_self_test_rehearses(monkeypatch):
    sizes = {"_OUTPUTS": 384, "_SINGLE_STEPS": 2, "_STACK_STEPS": 1, "_REPEATS": 2, "TILES": (16,)}
    sizes |= {"_HIDDEN": 128, "_MLP_SIZE": 128, "_TIMED_LAYERS": 1, "_TIMED_TOKENS": (2, 16, 32)}
    for name, value in sizes.items():
        monkeypatch.setattr(kernel_check, name, value)
    result = kernel_check.try_kernel("int8")
    assert self_tests.fault_in(json.loads(json.dumps(result))) is None
    assert kernel_check.local_kernel().as_measured(result).most_tokens == 0  # XLA is faster here.
