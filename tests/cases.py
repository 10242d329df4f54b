"""The fixture models, and the compiled functions that tests share."""

import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import safetensors.numpy

import ddtree_jax as dd
from ddtree_jax.decode.round import block_mask

FIXTURES = Path(__file__).parent / "fixtures"
CASES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))

prefill = jax.jit(dd.prefill, static_argnames="chunk_size")
run = jax.jit(dd.run)
draft = jax.jit(dd.draft)


@functools.cache
def pair(case, mesh=(1, 1), dtype="float32"):
    target = dd.load_target(FIXTURES / case / "target", dtype=dtype, mesh=mesh)
    return target, dd.load_drafter(FIXTURES / case / "drafter", target)


def prompts(case):
    lines = (FIXTURES / case / "prompts.jsonl").read_text().splitlines()
    return [json.loads(line)["input_ids"] for line in lines]


def expected(case):
    return json.loads((FIXTURES / case / "expected.json").read_text())


def arrays(case):
    return safetensors.numpy.load_file(FIXTURES / case / "arrays.safetensors")


@jax.jit
def forward(target, tokens):
    """The logits and every layer's output, for rows of whole sequences."""
    nodes = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    mask = block_mask(jnp.zeros(len(tokens), int), nodes, nodes[..., None] >= nodes[:, None])
    passed = target(tokens, target.empty_cache(len(tokens), 0), mask)
    return target.logits(passed.outputs[-1]), passed.outputs


def edited(source, folder, remove=(), tensors=None, **changes):
    """A copy of a checkpoint with other config keys; `tensors` edits the weights in place."""
    shutil.copytree(FIXTURES / source, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({key: value for key, value in config.items() if key not in remove})
    )
    if tensors:
        weights = safetensors.numpy.load_file(folder / "model.safetensors")
        tensors(weights)
        safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder
