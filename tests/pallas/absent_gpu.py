"""Compiles for a GPU that is not there. Run as a module, one GPU to a process.

    python -m tests.pallas.absent_gpu GPU KERNEL SHAPE...

prints one line of JSON for each shape, a JSON list of a dtype, the mask's promises and the fields
of `Sizes`. The word `loop` in place of a shape lowers the whole decode loop.
"""

import contextlib
import ctypes
import functools
import json
import os
import re
import sys
import tempfile

import jax
import jax.numpy as jnp

import ddtree_jax as dd
from ddtree_jax.decode.loop import run
from ddtree_jax.drafters.kinds import declare
from ddtree_jax.engine.batches import new_state
from ddtree_jax.layers.skeleton import Scope, abstract
from ddtree_jax.ops.mesh import DATA, MODEL
from ddtree_jax.pallas import KeyValues, TreeMask, gpus, tree_attention
from ddtree_jax.pallas.tiling import Sizes
from ddtree_jax.targets.registry import declare_target
from eval.gpu.absent import absent_device
from tests.pallas.conditions import QWEN3


@contextlib.contextmanager
def output_to(file):
    """Redirects the descriptor, since the compiler prints from C++."""
    saved = os.dup(1)
    os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def compile_kernel(device, kernel, dtype, shape, promises):
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())

    def array(*sizes, dtype=dtype):
        return jax.ShapeDtypeStruct((shape.rows, *sizes), dtype, sharding=sharding)

    own = array(shape.kv_heads, 1, shape.nodes, shape.head_size)
    context = array(shape.kv_heads, shape.capacity, shape.head_size)
    bound = array(1, dtype=jnp.int32)
    bits = array(1, shape.nodes, -(-shape.nodes // 32), dtype=jnp.uint32)
    mask = TreeMask(
        bound, bound, array(1, shape.nodes, dtype=jnp.int32), bits, shape.window, **promises
    )
    if shape.capacity % 128 == 0:  # as an engine has it
        sizes = (shape.rows * shape.capacity // 128, shape.kv_heads, 128, shape.head_size)
        context = jax.ShapeDtypeStruct(sizes, dtype, sharding=sharding)
        mask = mask.replace(pages=array(shape.capacity // 128, dtype=jnp.int32))
    operands = (
        array(shape.heads, 1, shape.nodes, shape.head_size),
        KeyValues(own, own),
        KeyValues(context, context),
        mask,
    )
    attend = jax.jit(tree_attention, static_argnames="implementation")
    with tempfile.TemporaryFile("w+") as file:
        with output_to(file), jax.default_device(device):
            compiled = attend.lower(*operands, implementation=kernel).compile()
        file.seek(0)
        dumps = file.read()

    def most(pattern):
        return max(map(int, re.findall(pattern, dumps)))

    return {
        "targets": sorted(set(re.findall(r"^\.target (\w+)", dumps, re.MULTILINE))),
        "matmuls": sorted(set(re.findall(r"\b(tcgen05\.mma|wgmma\.mma|mma\.sync)", dumps))),
        "uses_tma": "cp.async.bulk.tensor" in dumps,
        "registers": most(r"Used (\d+) registers"),
        "spilled_bytes": most(r"(\d+) bytes spill"),
        "shared_bytes": most(r"smem_scratch_bytes=(\d+)"),
        "tensor_memory_columns": most(r"tmem_scratch_cols=(\d+)"),
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
    }


def lower_decode_loop(device, kernel):
    mesh = jax.sharding.Mesh([[device]], (DATA, MODEL))
    loaded = dd.load_target(QWEN3 / "target", dtype="bfloat16")
    loaded_drafter = dd.load_drafter(QWEN3 / "drafter", loaded)
    state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P())),
        new_state(loaded, loaded_drafter, [[1, 2, 3]]),
    )
    skeletons = (
        declare_target(json.loads((QWEN3 / "target/config.json").read_text()), Scope(mesh)),
        declare(type(loaded_drafter), loaded_drafter.config, loaded_drafter.metadata, Scope(mesh)),
    )
    target, drafter = abstract(skeletons, mesh, jnp.bfloat16)
    loop = jax.jit(functools.partial(run, shape=dd.BestFirst(budget=15)))
    with tempfile.TemporaryFile() as file, output_to(file), jax.default_device(device):
        text = loop.lower(target.replace(attention=kernel), drafter, state).as_text()
    calls = re.findall(r'custom_call @"?([\w.]+)', text)
    return {"custom_calls": calls, "named": f"tree_attention_{kernel}" in text}


if __name__ == "__main__":
    os.environ.update({f"MOSAIC_GPU_DUMP_{name}": "1" for name in ("PTX", "PTXAS", "RESOURCES")})
    gpu_name, kernel, *shapes = sys.argv[1:]
    device = absent_device(getattr(gpus, gpu_name))
    for shape in shapes:
        if shape == "loop":
            report = lower_decode_loop(device, kernel)
        else:
            dtype, promises, *sizes = json.loads(shape)
            report = compile_kernel(device, kernel, dtype, Sizes(*sizes), promises)
        print(json.dumps(report), flush=True)
