"""The job that runs the kernels' self-tests with the GPU to itself, since they time things.

Later jobs find their results in the cache folder, and so run what a user's GPU would.
"""

import functools
from collections.abc import Iterator

from ddtree_jax.layers.weights.weight import self_test_of
from ddtree_jax.ops import self_tests, tree_solve
from ddtree_jax.ops.attention.choice import same_bits_self_test
from ddtree_jax.pallas import gpus
from eval.gpu.results import Record
from eval.gpu.worker import Case, Measure, Setup

_HEADS = {"Qwen3-8B": (32, 8, 128), "SmolLM2-135M": (9, 3, 64)}


def cases(setup: Setup) -> Iterator[Case]:
    if (gpu := gpus.current_gpu()) is None:
        return
    tests = {f"{name} matmul": self_test_of(name) for name in ("bfloat16", "int8")}
    tests["delta rule"] = tree_solve.SELF_TEST
    for kernel in (name for name in gpus.KERNELS if name in setup.probes):
        for model, heads in _HEADS.items():
            tests[f"same bits, {kernel}, {model}"] = same_bits_self_test(kernel, heads, "bfloat16")

    def prepare(name: str, test: self_tests.SelfTest) -> Measure:
        # This first run fills the compilation cache. Its times are dropped, as the GPU is shared.
        first = self_tests.run(test)

        def measure() -> Record:
            result = first if "failure" in first else self_tests.run(test)
            self_tests.remember(test, gpu, result)
            fault = self_tests.fault_in(result)
            summary = f"{name} {fault or 'passed'}: {result}"
            # Only a kernel that is right is timed.
            return {"summary": summary, "right": fault is None or "xla_seconds" in result}

        return measure

    for name, test in tests.items():
        yield Case(name, functools.partial(prepare, name, test), seconds=250)
