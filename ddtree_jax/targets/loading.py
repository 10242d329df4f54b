"""Loads a target from a hub id or a folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ddtree_jax.errors import InputError
from ddtree_jax.files.hub import CONFIG_FILE, ModelFiles, Name, open_model
from ddtree_jax.files.storage import read_json
from ddtree_jax.layers import conversion, skeleton
from ddtree_jax.layers.checkpoint import Checkpoint, InMemory
from ddtree_jax.layers.config import reading
from ddtree_jax.layers.names import Names
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.layers.weights.packed import last_conversion
from ddtree_jax.layers.weights.schemes import UNUSED_TENSORS
from ddtree_jax.ops.backend import arithmetic_type, backend_for
from ddtree_jax.ops.mesh import make_mesh
from ddtree_jax.progress import log
from ddtree_jax.targets.own_family import TargetKind
from ddtree_jax.targets.registry import declare_target
from ddtree_jax.targets.room import check_room
from ddtree_jax.targets.target import Target
from ddtree_jax.text.tokenizer_files import load_tokenizer

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Settings that transformers applies even to greedy decoding, and the value that turns each off.
_GREEDY_RULES = {"repetition_penalty": 1, "num_beams": 1} | dict.fromkeys(
    (
        *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
        *("no_repeat_ngram_size", "min_length", "min_new_tokens", "stop_strings"),
    ),
    0,
)


def load_target(
    name: Name = DEFAULT_TARGET,
    *,
    dtype: DTypeLike | None = None,
    mesh: tuple[int, int] = (1, 1),
    weights: str | None = None,
    kind: TargetKind | None = None,
    tensors: Mapping[str, Any] | None = None,
) -> Target:
    """Loads a language model and its tokenizer.

    Args:
        name: A hub id, which may end in `@REVISION`, or a folder in transformers' format.
        dtype: The dtype of the arithmetic: float32, the default on a CPU, or bfloat16, the default
            elsewhere.
        mesh: How many devices split the batch, and how many split the weights.
        weights: `int8` quantises the weights as they load. By default they stay as the checkpoint
            has them.
        kind: For a family that is not built in, the function that declares it, or its name as
            `FILE.py:NAME`.
        tensors: Arrays to copy in the place of the checkpoint's weights, under its names. Only the
            config and the tokenizer are then read.
    """
    if weights not in (None, "int8"):
        raise InputError(f"weights cannot be {weights!r}; use 'int8', or leave it out")
    devices = make_mesh(mesh)
    dtype = arithmetic_type(dtype, devices)
    # The config is checked before any weights are downloaded.
    files = open_model(name)
    raw = _config(files)
    outline = declare_target(raw, Scope(devices), kind)
    is_quantised = any(each.get("quantization_config") for each in _sections(raw))
    if weights and is_quantised:
        raise InputError(f"{name} is quantised already; leave out weights, or use the original")
    shapes = skeleton.abstract(converted_skeleton(outline, None, dtype, weights), devices, dtype)
    check_room(os.fspath(name), shapes, devices, may_quantise=not (weights or is_quantised))
    stop_ids, tokenizer = _stop_ids(files, raw), load_tokenizer(files)
    vocab_size = outline.config.vocab_size
    ends = [n for n in tokenizer.end_of_turn_ids if n < vocab_size] if tokenizer else []
    stop_ids = tuple(dict.fromkeys([*stop_ids, *ends]))

    checkpoint = Checkpoint(files) if tensors is None else InMemory(tensors, Path("the dict"))
    checkpoint.skip(suffixes=("rotary_emb.inv_freq", *UNUSED_TENSORS))
    declared = declare_target(raw, Scope(devices, checkpoint), kind)
    declared = converted_skeleton(declared, checkpoint, dtype, weights)
    target = skeleton.load(declared, checkpoint, devices, dtype)
    last_conversion.cache_clear()
    return target.replace(name=os.fspath(name), tokenizer=tokenizer, stop_ids=stop_ids)


def converted_skeleton(
    declared: Target, checkpoint: Checkpoint | None, dtype: DTypeLike, weights: str | None
) -> Target:
    """The skeleton with the back end and the weight formats that it will be loaded with."""
    backend = backend_for(declared.mesh, bool(weights) or conversion.is_large(declared))
    converted = conversion.convert(declared, checkpoint, dtype, backend, bool(weights))
    names = Names.of(converted, declared.names.declared)
    return converted.replace(
        names=names, weights=weights, backend=backend, attention=backend.attention
    )


def outline_target(
    name: Name, mesh: Mesh, dtype: DTypeLike, kind: TargetKind | None = None
) -> Target:
    """A target with shapes and shardings in the place of arrays, made from the config alone."""
    declared = declare_target(_config(open_model(name)), Scope(mesh), kind)
    return skeleton.abstract(declared, mesh, dtype).replace(name=os.fspath(name))


def _config(files: ModelFiles) -> dict[str, Any]:
    raw = read_json(files.folder / CONFIG_FILE)
    if "quantization_config" not in raw and (modelopt := files.fetch("hf_quant_config.json")):
        raw["quantization_config"] = read_json(*modelopt)
    return raw


def _sections(raw: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The text model's settings, and those of a multimodal wrapper."""
    return [raw.get("text_config") or {}, raw]


def _stop_ids(files: ModelFiles, raw: Mapping[str, Any]) -> tuple[int, ...]:
    generation = files.fetch("generation_config.json", usual=True)
    settings = read_json(*generation) if generation else {}
    if keys := [key for key, off in _GREEDY_RULES.items() if (settings.get(key) or off) != off]:
        log.info(
            "Outside the server, a request takes no %s from generation_config.json",
            ", ".join(keys),
        )
    own = settings.get("eos_token_id")
    given = [each.get("eos_token_id") for each in _sections(raw)] if own is None else [own]
    with reading(f"eos_token_id in {files.folder}"):
        return tuple(int(token) for ids in given if ids is not None for token in np.atleast_1d(ids))
