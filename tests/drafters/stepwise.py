"""The targets and drafters of `fixtures/stepwise`."""

import functools
import tempfile
from pathlib import Path

import safetensors.numpy

import ddtree_jax as dd
from tests import cases

FOLDER = cases.FIXTURES / "stepwise"
_kept = tempfile.TemporaryDirectory()


@functools.cache
def hybrid_with_a_head():
    head = safetensors.numpy.load_file(FOLDER / "qwen3.5-mtp" / "model.safetensors")
    folder = Path(_kept.name) / "hybrid"
    return cases.edited("qwen3.5-hybrid/target", folder, tensors=lambda own: own.update(head))


@functools.cache
def pair(name):
    if name.endswith("mtp"):
        folder = hybrid_with_a_head() if "qwen" in name else cases.FIXTURES / "deepseek-mla/target"
        target = dd.load_target(folder, dtype="float32")
        return target, dd.load_drafter("mtp", target)
    target = cases.pair("qwen3")[0]
    return target, dd.load_drafter(FOLDER / name, target)
