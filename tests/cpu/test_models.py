"""Whole models that are wide enough for the CPU kernels, against the same ones on XLA alone."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import ddtree_jax as dd
from ddtree_jax.cpu import library
from ddtree_jax.layers.skeleton import Scope, initialise
from ddtree_jax.ops.mesh import make_mesh
from ddtree_jax.targets.families import declare_target
from ddtree_jax.training import new_drafter
from tests.pallas.conditions import needs_cpu_kernels

pytestmark = needs_cpu_kernels

DENSE = {"model_type": "qwen3", "vocab_size": 301, "hidden_size": 256, "intermediate_size": 160}
DENSE |= {
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
EXPERTS = DENSE | {"model_type": "qwen3_moe", "moe_intermediate_size": 128, "num_experts": 4}
EXPERTS |= {"num_experts_per_tok": 2}
PROMPTS = [[*range(5, 45)], [7, 3]]


def write_target(folder, config, dtype=jnp.bfloat16):
    target = initialise(declare_target(config, Scope(make_mesh())), 0, make_mesh(), dtype)
    tensors = jax.tree.map(np.ascontiguousarray, target.names.published(target))
    for name in [name for name in tensors if ".experts." in name]:
        prefix, fused = name.rsplit(".", 1)
        parts = ["down"] if fused == "down_proj" else ["gate", "up"]
        for part, array in zip(parts, np.split(tensors.pop(name), len(parts), 1), strict=True):
            tensors |= {f"{prefix}.{n}.{part}_proj.weight": x.copy() for n, x in enumerate(array)}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def answers(target, drafter=None):
    options = {"batch_size": 2, "max_new_tokens": 12, "temperature": 0.5}
    replies = dd.generate(target, drafter, PROMPTS, tree=dd.BestFirst(3), **options)
    return replies[0].attention, [reply.token_ids for reply in replies]


@pytest.mark.parametrize("config", [DENSE, pytest.param(EXPERTS, marks=pytest.mark.slow)])
def test_the_kernels_leave_the_tokens_as_they_are(config, tmp_path, monkeypatch):
    target = dd.load_target(write_target(tmp_path, config))
    assert (target.dtype, target.head.weight.values.dtype) == (jnp.float32, jnp.bfloat16)
    name, tokens = answers(target, new_drafter(target, layers=1, block_size=4, mask_token_id=0))
    monkeypatch.setattr(library, "is_ready", lambda: False)
    monkeypatch.setattr(library, "call", None)
    assert (name, answers(dd.load_target(tmp_path))) == ("cpu", ("xla", tokens))


@pytest.mark.slow
def test_a_mesh_leaves_the_tokens_as_they_are(tmp_path):
    folder = write_target(tmp_path, DENSE)
    assert answers(dd.load_target(folder, mesh=(2, 2))) == answers(dd.load_target(folder))


@pytest.mark.parametrize("stored", [jnp.float32, jnp.float16])
def test_a_weight_is_never_rounded_for_their_sake(stored, tmp_path):
    assert (
        dd.load_target(write_target(tmp_path, DENSE, stored)).head.weight.values.dtype
        == jnp.float32
    )
