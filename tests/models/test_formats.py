"""Quantised checkpoints, against transformers on the weights that each format's package unpacks."""

import json

import jax
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.files.hub import open_model
from ddtree_jax.layers import Linear, Projections, conversion
from ddtree_jax.layers.checkpoint import Checkpoint
from ddtree_jax.layers.weights.kernel_check import random_weight
from ddtree_jax.layers.weights.packed import Packed
from ddtree_jax.layers.weights.schemes import formats_of
from ddtree_jax.layers.weights.weight import Weight
from ddtree_jax.ops.mesh import bytes_on_each_device, make_mesh
from ddtree_jax.targets.loading import outline_target
from tests import cases
from tests.pallas.conditions import needs_cpu_kernels

FOLDER = cases.FIXTURES / "formats"
NAMES = sorted(path.name for path in FOLDER.iterdir())


def check(name, mesh=(1, 1)):
    target, wanted = dd.load_target(FOLDER / name, mesh=mesh), cases.arrays(f"formats/{name}")
    logits, _ = cases.forward(target, wanted["input_ids"][None])
    np.testing.assert_allclose(logits[0], wanted["logits"], atol=1e-4)
    return target


def among(names, *quick):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.exhaustive) for n in names]


@pytest.mark.parametrize("name", among(NAMES, *set(NAMES) - {"fp8-glm5", "mxfp4-gpt-oss"}))
def test_logits(name):
    check(name)


@pytest.mark.parametrize("name", among(NAMES, "mxfp4-gpt-oss"))
def test_on_a_mesh_where_groups_lie_on_two_devices(name):
    assert check(name, (1, 4)).identity() == dd.load_target(FOLDER / name).identity()


@needs_cpu_kernels
@pytest.mark.parametrize("name", NAMES)
def test_the_cpu_kernels_give_the_same_logits_and_identity(name, monkeypatch):
    in_xla = dd.load_target(FOLDER / name)
    monkeypatch.setattr(conversion, "is_large", lambda _: True)
    target = check(name)
    parts = jax.tree.leaves(target, is_leaf=lambda part: isinstance(part, Weight))
    assert {type(part) for part in parts if isinstance(part, Weight)} == {Packed}
    assert target.identity() == in_xla.identity()


def test_partial_blocks_on_a_mesh():
    target = dd.load_target(cases.FIXTURES / "qwen3-block-fp8/target", mesh=(1, 2))
    wanted = cases.arrays("qwen3-block-fp8")
    logits, _ = cases.forward(target, wanted["input_ids"][None].astype(np.int32))
    np.testing.assert_allclose(logits[0], wanted["target_logits"], atol=1e-4)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "int4-channel"])
def test_weights_stay_packed_and_the_config_alone_gives_their_size(name):
    target = dd.load_target(FOLDER / name, dtype="bfloat16")
    outline = outline_target(FOLDER / name, make_mesh(), "bfloat16")
    assert bytes_on_each_device(outline) == bytes_on_each_device(target)
    checkpoint = Checkpoint(open_model(FOLDER / name))
    stored = [checkpoint.read(key, checkpoint.shape(key), ()) for key in sorted(checkpoint.unread)]
    # These tiny blocks make FP8's scales, one for each output, a quarter of its bytes.
    assert bytes_on_each_device(target) < 1.25 * sum(array.nbytes for array in stored)


@pytest.mark.parametrize("name", ["int4-kimi", "mxfp4-gpt-oss", "fp8-glm5"])
def test_a_device_reads_only_its_part_of_the_experts(name, monkeypatch):
    read, shares = Checkpoint.read, []

    def counted(self, key, shape, index):
        part = read(self, key, shape, index)
        if ".experts." in key and key.endswith(("weight", "packed", "blocks")):
            shares.append(part.size / np.prod(shape))
        return part

    monkeypatch.setattr(Checkpoint, "read", counted)
    experts = dd.load_target(FOLDER / name, mesh=(1, 2)).layers[0].mlp.experts
    assert 0.4 < min(shares) <= max(shares) <= 0.5
    codes = jax.tree.leaves(experts.down)[0]
    assert 2 * codes.addressable_shards[0].data.size == codes.size


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4", "fp8"])
def test_loaded_weights_are_fused_as_a_drafter_on_a_gpu_needs(format):
    parts = [random_weight(format, (8, 64), seed) for seed in range(2)]
    if format == "nvfp4":
        parts[1] = parts[1].replace(factor=3 * parts[1].factor)
    fused = Projections.of(*map(Linear, parts)).joined().whole.weight
    wanted = np.vstack([part.matrix("float32") for part in parts])
    np.testing.assert_array_equal(fused.matrix("float32"), wanted)


def test_weights_of_two_formats_or_group_sizes_stay_apart():
    first = random_weight("int4", (8, 64))
    for other in (first.replace(scales=first.scales[:, :1]), random_weight("mxfp4", (8, 64))):
        assert Projections.of(Linear(first), Linear(other)).joined().whole is None


@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.parametrize("dtype", ["int32", "float8_e4m3fn"])
def test_codes_in_the_place_of_a_dense_weight_are_refused(dtype, weights):
    folder = cases.FIXTURES / "qwen3/target"
    target = dd.load_target(folder)
    tensors, name = target.names.published(target), "model.layers.0.mlp.down_proj.weight"
    tensors[name] = tensors[name].astype(dtype)
    with pytest.raises(dd.InputError, match=f"{name} is {dtype}, which config"):
        dd.load_target(folder, tensors=tensors, weights=weights)


def integers(layout="pack-quantized", **changes):
    group = {"weights": {"type": "int", "num_bits": 4, "group_size": 32} | changes}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}}


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (integers(symmetric=False), "asymmetric INT4"),
        (integers(actorder="group"), "reordered INT4"),
        (integers(num_bits=8), "pack-quantized INT8"),
        (integers("marlin-24"), "marlin-24 INT4"),
        (integers() | {"moe_sparsity_config": {"method": "prune"}}, "pruned experts"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp4 experts"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "a block cannot be"),
    ],
)
def test_other_variants_are_refused_by_name(scheme, message):
    with pytest.raises(dd.InputError, match=message):
        formats_of(scheme)


def test_scales_must_suit_the_block_of_the_config(tmp_path):
    raw = json.loads((FOLDER / "fp8-ue8m0/config.json").read_text())["quantization_config"]
    changes = {"quantization_config": raw | {"weight_block_size": [16, 8]}}
    with pytest.raises(dd.InputError, match="weight_scale_inv has shape"):
        dd.load_target(cases.edited("formats/fp8-ue8m0", tmp_path / "model", **changes))
