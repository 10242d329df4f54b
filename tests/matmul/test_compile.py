"""What the interpreter cannot see of the matmul kernel. As a module, it compiles for one GPU."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from ddtree_jax.layers.weights import kernel_check
from ddtree_jax.layers.weights.weight import Chosen
from ddtree_jax.pallas import gpus
from ddtree_jax.pallas.matmul.formats import FORMATS
from ddtree_jax.pallas.matmul.tiling import TILES
from tests.pallas.conditions import needs_compiler

pytestmark = pytest.mark.slow

BUILDS = {
    "H100": ("sm_90a", "wgmma.mma"),
    "B200": ("sm_100a", "tcgen05.mma"),
    "RTX_PRO_6000": ("sm_120a", "mma.sync"),
}
MATRIX, EXPERTS = (5120, 17_408), (128, 2048, 768)
QUICK = [
    ("bfloat16", MATRIX, 64, "heads"),
    ("nvfp4", MATRIX, 64, "gated"),
    ("int8", EXPERTS, 16, "none"),
    ("int8", (25_328, 1024), 16, "residual"),  # Qwen3's shortlist ends inside a piece of outputs.
]
ALL = [
    (name, shape, size, fusion)
    for name in FORMATS
    for size in TILES
    for shape, fusion in [(EXPERTS, "gated"), *((MATRIX, x) for x in kernel_check.FUSIONS[1:])]
]


def report(device, format, shape, tokens, fusion):
    from tests.pallas.absent_gpu import output_to

    weight = jax.eval_shape(lambda: kernel_check.random_weight(format, tuple(shape)))
    stored = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(weight))
    if len(shape) == 3:
        weight, tokens = Chosen(weight, jnp.arange(8)), 8 * tokens
    fused = kernel_check.random_fusion(fusion, tokens, weight)
    placement = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
    operands = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement),
        (weight, jax.ShapeDtypeStruct((tokens, shape[-1]), jnp.bfloat16), fused),
    )
    with tempfile.TemporaryFile("w+") as file:
        with output_to(file), jax.default_device(device):
            compiled = (
                jax.jit(kernel_check.through(kernel_check.local_kernel()))
                .lower(*operands)
                .compile()
            )
        file.seek(0)
        dumps = file.read()
    return {
        "targets": sorted(set(re.findall(r"^\.target (\w+)", dumps, re.MULTILINE))),
        "matmuls": sorted(set(re.findall(r"\b(tcgen05\.mma|wgmma\.mma|mma\.sync)", dumps))),
        "registers": int(re.search(r"Used (\d+) registers", dumps)[1]),
        "spilled_bytes": int(re.search(r"(\d+) bytes spill", dumps)[1]),
        "shared_bytes": int(re.search(r"smem_scratch_bytes=(\d+)", dumps)[1]),
        "overlaps": "griddepcontrol.wait" in dumps,
        "serialised": "instructions are serialized" in dumps,
        "temporary_share": compiled.memory_analysis().temp_size_in_bytes / stored,
    }


@needs_compiler
@pytest.mark.parametrize(
    ("gpu", "cases"),
    [
        *(pytest.param(gpu, QUICK, id=gpu) for gpu in BUILDS),
        *(pytest.param(gpu, ALL, id=f"{gpu}-all", marks=pytest.mark.exhaustive) for gpu in BUILDS),
    ],
)
def test_it_compiles_with_no_spills_and_no_copy_of_the_weight(gpu, cases):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    done = subprocess.run(
        [sys.executable, "-m", __name__, gpu, json.dumps(cases)],
        cwd=Path(__file__).parents[2],
        env=os.environ
        | settings
        | {f"MOSAIC_GPU_DUMP_{name}": "1" for name in ("PTX", "PTXAS", "RESOURCES")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    target, matmul = BUILDS[gpu]
    for case, line in zip(cases, done.stdout.splitlines(), strict=True):
        print(gpu, case, line)
        found = json.loads(line)
        assert (found["targets"], found["matmuls"]) == ([target], [matmul])
        assert found["spilled_bytes"] == 0
        assert found["shared_bytes"] <= getattr(gpus, gpu).shared_bytes
        assert found["overlaps"]
        assert not found["serialised"]
        assert found["temporary_share"] < 1  # The parts of the sums, but no weight.


if __name__ == "__main__":
    from eval.gpu.absent import absent_device

    device = absent_device(getattr(gpus, sys.argv[1]))
    for case in json.loads(sys.argv[2]):
        print(json.dumps(report(device, *case)), flush=True)
