"""If `$ONE_CALL` is a command that runs `one_call.cc`, these tests reach the kernels through it."""

import functools
import os
import shlex
import subprocess

import jax
import numpy as np
import pytest

from ddtree_jax.cpu import library


def run_elsewhere(kernel, results, attributes, *operands):
    operands = [np.asarray(operand) for operand in operands]
    mapped = operands[0].ndim - 2 if kernel == "packed" else 0
    leading = np.broadcast_shapes(*(operand.shape[:mapped] for operand in operands))
    results = [np.empty((*leading, *result.shape), result.dtype) for result in results]
    words = [*shlex.split(os.environ["ONE_CALL"]), kernel]
    for role, arrays in (("in", operands), ("out", results)):
        for array in arrays:
            words += [role, array.dtype, array.ndim, *array.shape]
    for name, value in sorted(attributes.items()):
        words += ["set", np.asarray(value).dtype, name, float(value)]
    given = b"".join(operand.tobytes() for operand in operands)
    output = subprocess.check_output(list(map(str, words)), input=given)
    starts = np.cumsum([0, *(result.nbytes for result in results)])
    return [
        np.frombuffer(output[start:], result.dtype, result.size).reshape(result.shape)
        for result, start in zip(results, starts, strict=False)
    ]


def ffi_call_elsewhere(name, results, vmap_method):
    def call(*operands, **attributes):
        run = functools.partial(run_elsewhere, name.removeprefix("ddtree_"), results, attributes)
        return jax.pure_callback(run, results, *operands, vmap_method=vmap_method)

    return call


@pytest.fixture(autouse=True)
def _kernels_elsewhere(monkeypatch):
    if "ONE_CALL" in os.environ:
        monkeypatch.setattr(library, "is_ready", lambda: True)
        monkeypatch.setattr(jax.ffi, "ffi_call", ffi_call_elsewhere)
