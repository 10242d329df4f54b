"""Whole models that are wide enough for the CPU kernels, against the same ones on XLA alone."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import ddtree_jax as dd
from ddtree_jax.cpu import library
from ddtree_jax.models import weights
from ddtree_jax.models.families import declare_target
from ddtree_jax.models.mesh import make_mesh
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
    skeleton = declare_target(config, weights.Scope(make_mesh()))
    arrays = jax.tree.leaves(weights.initialise(skeleton, 0, make_mesh(), dtype))
    tensors = {}
    for tensor, array in zip(jax.tree.leaves(skeleton), map(np.asarray, arrays), strict=True):
        if ".experts." not in tensor.name:
            tensors[tensor.name] = array
            continue
        prefix, fused = tensor.name.rsplit(".", 1)
        name = "down" if fused == "down_proj" else "up" if tensor.entries[0] else "gate"
        tensors |= {f"{prefix}.{n}.{name}_proj.weight": x for n, x in enumerate(array)}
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
    assert (target.dtype, target.head.weight.dtype) == (jnp.float32, jnp.bfloat16)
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
    assert dd.load_target(write_target(tmp_path, DENSE, stored)).head.weight.dtype == jnp.float32
