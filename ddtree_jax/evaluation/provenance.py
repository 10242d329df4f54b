"""What a stored result was made with: the models, the versions and the hardware."""

import contextlib
import importlib.metadata
import os
import platform
import zlib
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.tree_choice import is_quantised
from ddtree_jax.files.code import source_digest
from ddtree_jax.files.fingerprint import fingerprint
from ddtree_jax.files.storage import digest
from ddtree_jax.targets.target import Target, routing_of
from ddtree_jax.text.tokenizer import tokenizer_identity
from ddtree_jax.tree import Shape

DRAFTERS_WEIGHTS = "drafter's weights"
TOKENIZER = "tokenizer or chat template"
UNQUANTISED = "exact"

_LONGEST_AFTER_HEADER = 48  # characters, enough for an empty pair of reasoning tags


def models_identity(target: Target, drafter: Drafter) -> dict[str, str]:
    """Digests of the target and the drafter, and their precision. Their names do not matter."""
    arithmetic = {"weights": target.weights or UNQUANTISED, "dtype": target.dtype.name}
    arithmetic[DRAFTERS_WEIGHTS] = "int8" if is_quantised(target, drafter) else UNQUANTISED
    return arithmetic | {"target": target.identity(), "drafter": drafter.identity()}


def inputs_identity(target: Target, drafter: Drafter) -> dict[str, str]:
    """Digests of what decides a result besides the weights. Earlier releases stored none."""
    return {
        TOKENIZER: tokenizer_identity(target.tokenizer),
        "set of stop tokens": str(sorted(target.stop_ids)),
        "version of the drafter's code": str(fingerprint(type(drafter))),
        **routing_of(target),
    }


def normalised_prompt(target: Target, prompt_ids: Sequence[int]) -> str:
    """A prompt in a form that tells whether two are the same, or one is the start of another.

    It is text without white space, so it does not depend on how the text was tokenised. It ends
    with the assistant's header, since what a chat template writes after that differs between turns.
    """
    if target.tokenizer is None:
        return "".join(f"{token}," for token in prompt_ids)
    text, frame = target.tokenizer.decode(prompt_ids), target.tokenizer.frame
    text, header = ("".join(each.split()) for each in (text, frame.before_answer if frame else ""))
    before, found, after = text.rpartition(header) if header else ("", "", "")
    return before + found if found and len(after) <= _LONGEST_AFTER_HEADER else text


def shapes_identity(shapes: Sequence[Shape]) -> str:
    """A digest of the shapes' fitted weights, in any order, and of a user's own code in them."""
    weights = sorted(zlib.crc32(np.asarray(x).tobytes()) for x in jax.tree.leaves(shapes))
    return digest([weights, [source_digest(type(shape)) for shape in shapes]])


def environment(target: Target) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("ddtree-jax", "jax", "jaxlib", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions | {"hardware": hardware(target)}


def hardware(target: Target) -> str:
    device = target.mesh.local_devices[0]
    if device.platform != "cpu":
        return f"{target.mesh.size} x {device.device_kind}"
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} cores of {name}"
