"""The jobs that time each GPU-only variant of the round against a round without it.

A patch takes a variant out while a program is traced. Most were added to save kernel launches.
"The same bits" is expected to cost a little.
"""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax import lax

from ddtree_jax.layers.attention import Attention
from ddtree_jax.layers.weights.weight import Dense, Weight
from ddtree_jax.ops import tree_solve
from ddtree_jax.ops.attention import entry
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import growth, top_k
from eval.gpu import models
from eval.gpu.jobs.round import Bench, Loop, passed_attentions
from eval.gpu.results import Record
from eval.gpu.timing import TRACING
from eval.gpu.worker import Case, Measure, Setup, once

_CONFIGS = {
    "Qwen3-8B": models.QWEN3_8B,
    "SmolLM2-135M": models.SMOLLM2_135M,
    "Qwen3.6, 8 layers": models.MODELS["Qwen3.6-27B"] | {"num_hidden_layers": 8},
}
_CONTEXT, _REPEATS = 512, 3
_FORWARD, _TESTED_KERNEL, _SCAN = Target.__call__, Weight.tested_kernel, lax.scan


class Variant(NamedTuple):
    """A GPU-only variant: the attribute to patch, its replacement, and the loops to time.

    Attributes:
        absent: What is different in the `Loop` without it.
    """

    owner: Any
    attribute: str
    stand_in: Any
    budgets: tuple[int, ...]
    shape: str = "best-first"
    absent: Mapping[str, Any] = {}

    @contextlib.contextmanager
    def without(self) -> Iterator[None]:
        """Patches the variant out. JAX's caches are cleared, or a stale trace would be reused."""
        with TRACING, mock.patch.object(self.owner, self.attribute, self.stand_in):
            jax.clear_caches()
            try:
                yield
            finally:
                jax.clear_caches()


def _without_twin(target: Target, *arguments: Any) -> Any:
    backend = dataclasses.replace(target.backend, least_tokens=1)
    return _FORWARD(target.replace(backend=backend), *arguments)


def _project_apart(attention: Attention, *arguments: Any) -> Any:
    return attention.replace(joins_heads=False).project(*arguments)


def _without_overlap(weight: Weight, dtype: Any) -> Any:
    kernel = _TESTED_KERNEL(weight, dtype)
    return kernel and dataclasses.replace(kernel, overlap=False)


def _never(*_: Any) -> None:
    return None


def _rolled(*arguments: Any, unroll: Any = 1, **options: Any) -> Any:
    return _SCAN(*arguments, **options)


# A budget of 0 is a plain step.
VARIANTS = {
    "fused matmuls": Variant(Dense, "_kernel_for", _never, (0, 63)),
    "dependent launch": Variant(Weight, "tested_kernel", _without_overlap, (0, 63)),
    "drafter in int8": Variant(Target, "__call__", _FORWARD, (63,), absent={"exact_drafter": True}),
    "the same bits": Variant(entry, "same_bits_tiling", _never, (0, 63)),
    "the default tree in one graph": Variant(lax, "scan", _rolled, (63,), "ngram"),
    "all paths at once": Variant(growth, "possible_paths", _never, (63,)),
    "top-k by counting": Variant(top_k, "by_counting", top_k.by_sorting, (63,)),
    "twin token": Variant(Target, "__call__", _without_twin, (0,)),
    "joint projection": Variant(Attention, "_project_together", _project_apart, (0, 63)),
}
RECURRENT_VARIANTS = {"the delta rule's kernel": Variant(tree_solve, "for_kernel", _never, (63,))}


def cases(setup: Setup, model: str) -> Iterator[Case]:
    bench, attention = Bench(setup, _CONFIGS[model], _CONTEXT), passed_attentions(setup)[0]
    variants = RECURRENT_VARIANTS if "linear_num_key_heads" in _CONFIGS[model] else VARIANTS
    usual = once(bench.lower)
    usual_program = once(lambda loop: usual(loop).compile())

    def prepare(name: str, loop: Loop) -> Measure:
        # Compiled first, so that both programs get the same matmuls from the autotuner's cache.
        with_it, other = usual_program(loop), loop._replace(**variants[name].absent)
        with variants[name].without():
            patched = bench.lower(other)
        if patched.as_text() == usual(loop).as_text() and not setup.rehearsal:
            return lambda: {"summary": f"{name} is not in use, so there is nothing to compare"}
        programs = ((loop, with_it), (other, patched.compile()))

        def measure() -> Record:
            """Alternates the two programs, so that a drift in the GPU's clock slows both."""
            pairs = [[bench.seconds(*each) for each in programs] for _ in range(_REPEATS)]
            present, absent = zip(*pairs, strict=True)
            return {"model": model, "variant": name, **loop._asdict()} | {
                "seconds": statistics.median(present),
                "absent_seconds": statistics.median(absent),
                "spread_seconds": max(max(each) - min(each) for each in (present, absent)),
            }

        return measure

    for name, variant in variants.items():
        for loop in (Loop(budget, attention, shape=variant.shape) for budget in variant.budgets):
            yield Case(f"{name}, {loop.name}", functools.partial(prepare, name, loop), seconds=60)
