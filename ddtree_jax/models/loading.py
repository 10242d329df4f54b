"""Targets and drafters from a hub id or a folder, and drafters back to a folder."""

import dataclasses
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import read_json, write_atomically, write_json
from ddtree_jax.models import weights
from ddtree_jax.models.checkpoint import SETTINGS_FILES, WEIGHT_FILES, Checkpoint, locate
from ddtree_jax.models.config import reading
from ddtree_jax.models.drafter import Drafter
from ddtree_jax.models.drafter_config import (
    DrafterConfig,
    check_pair,
    exported_config,
    parse_drafter_config,
)
from ddtree_jax.models.families import declare_target
from ddtree_jax.models.mesh import make_mesh, on_cpu
from ddtree_jax.models.quantisation import UNUSED_SCALES
from ddtree_jax.models.target import Target
from ddtree_jax.models.tokenizer import load_tokenizer
from ddtree_jax.models.weights import Scope

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUNDLED_DRAFTER = Path(__file__).parent / "bundled"
SHAPES_FILE = "shapes.npz"  # not safetensors, which SGLang and vLLM would take for weights

_MODELOPT_CONFIG = "hf_quant_config.json"
_OWN_TABLES = ("embed_tokens", "lm_head")

Name = str | os.PathLike[str]


def load_target(
    name: Name = DEFAULT_TARGET, *, dtype: DTypeLike | None = None, mesh: tuple[int, int] = (1, 1)
) -> Target:
    """Loads a language model and its tokenizer.

    Args:
        name: A hub id, or a folder in transformers' format.
        dtype: Of the arithmetic: float32, the default on a CPU, or bfloat16, the default elsewhere.
        mesh: How many devices split the rows, and how many split the weights.
    """
    devices = make_mesh(mesh)
    dtype = arithmetic_type(dtype, devices)
    # The config is judged before any weights are downloaded.
    folder = locate(name, SETTINGS_FILES)
    raw = _target_config(folder)
    declare_target(raw, Scope(devices))
    tokenizer, stop_ids = load_tokenizer(folder), _stop_ids(folder, raw)

    checkpoint = Checkpoint(locate(name, WEIGHT_FILES))
    checkpoint.skip(suffixes=("rotary_emb.inv_freq", *UNUSED_SCALES))
    skeleton = declare_target(raw, Scope(devices, checkpoint))
    target = weights.load(skeleton, checkpoint, devices, dtype)
    return target.replace(name=os.fspath(name), tokenizer=tokenizer, stop_ids=stop_ids)


def outline_target(name: Name, mesh: Mesh, dtype: DTypeLike) -> Target:
    """Shapes and placements, from the config alone. Quantised weights count as `dtype`."""
    skeleton = declare_target(_target_config(locate(name, SETTINGS_FILES)), Scope(mesh))
    return weights.abstract(skeleton, mesh, dtype).replace(name=os.fspath(name))


def _target_config(folder: Path) -> dict[str, Any]:
    raw = read_json(folder / "config.json")
    if "quantization_config" not in raw and (folder / _MODELOPT_CONFIG).exists():
        raw["quantization_config"] = read_json(folder / _MODELOPT_CONFIG)
    return raw


def arithmetic_type(dtype: DTypeLike | None, mesh: Mesh) -> np.dtype:
    if dtype is None:
        dtype = "float32" if on_cpu(mesh) else "bfloat16"
    for known in (np.dtype(jnp.float32), np.dtype(jnp.bfloat16)):
        if dtype in (known.name, known):
            return known
    raise InputError(f"the arithmetic cannot be {dtype}; use float32 or bfloat16")


def _stop_ids(folder: Path, raw: Mapping[str, Any]) -> tuple[int, ...]:
    path = folder / "generation_config.json"
    ids = read_json(path).get("eos_token_id") if path.exists() else None
    if ids is None:
        ids = raw.get("text_config", raw).get("eos_token_id", raw.get("eos_token_id"))
    with reading(f"eos_token_id in {folder}"):
        return () if ids is None else tuple(int(token) for token in np.atleast_1d(ids))


def find_drafter(name: Name | None, target_name: str) -> Name:
    if name is not None:
        return name
    if target_name.lower() != DEFAULT_TARGET.lower():
        raise InputError(
            f"the bundled drafter is for {DEFAULT_TARGET}, not {target_name}; name a drafter with "
            "--drafter, make one with `ddtree train`, or use --method plain"
        )
    return BUNDLED_DRAFTER


def read_drafter_config(name: Name) -> DrafterConfig:
    return parse_drafter_config(read_json(locate(name, ["config.json"]) / "config.json"))


def load_drafter(name: Name | None, target: Target) -> Drafter:
    """Loads a DFlash drafter onto its target's devices, in its target's arithmetic.

    Args:
        name: A hub id or a folder. None is the bundled drafter, which is for the default target.
        target: The model that it drafts for.
    """
    name = find_drafter(name, target.name)
    config = read_drafter_config(name)
    check_pair(config, target.config)
    folder = locate(name, (*WEIGHT_FILES, SHAPES_FILE))
    config, checkpoint = dataclasses.replace(config, folder=folder), Checkpoint(folder)
    checkpoint.skip(("t2d", "verifier_"))  # what speculators keeps only for training
    own = [table for table in _OWN_TABLES if checkpoint.shape(f"{table}.weight")]
    skeleton = Drafter.declare(config, Scope(target.mesh, checkpoint), own)
    drafter = weights.load(skeleton, checkpoint, target.mesh, target.dtype)
    if drafter.vocabulary is not None:
        ids = np.asarray(drafter.vocabulary)
        if ids.min() < 0 or ids.max() >= target.config.vocab_size:
            raise InputError(f"d2t in {name} points outside the vocabulary; export it again")
    return drafter


def save_drafter(drafter: Drafter, folder: Name) -> None:
    """Writes config.json and bfloat16 weights: in z-lab's format, unless they need speculators'."""
    stack = drafter.config.stack
    own = itertools.compress(_OWN_TABLES, (drafter.embedding, drafter.head))
    skeleton = Drafter.declare(drafter.config, Scope(make_mesh()), list(own))
    tensors = {}
    for tensor, array in zip(jax.tree.leaves(skeleton), jax.tree.leaves(drafter), strict=True):
        values = np.asarray(array)
        if values.shape != tensor.shape:  # KV heads that were repeated to fill the model axis
            heads = values.reshape(stack.kv_heads, -1, stack.head_size, *tensor.shape[1:])
            values = heads[:, 0].reshape(tensor.shape)
        # safetensors writes the memory of a strided view as it lies.
        tensors[tensor.name] = np.ascontiguousarray(values, tensor.dtype or jnp.bfloat16)
    if drafter.vocabulary is not None:
        tensors["d2t"] = tensors["d2t"].astype(np.int64)
        tensors["t2d"] = np.isin(np.arange(stack.vocab_size), drafter.vocabulary)
    content = safetensors.numpy.save(tensors, metadata={"format": "pt"})
    write_atomically(Path(folder) / "model.safetensors", content)
    config = exported_config(drafter.config) | {"dtype": "bfloat16"}
    write_json(Path(folder) / "config.json", config)
