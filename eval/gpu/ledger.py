"""Counts what a round costs on a GPU that you do not have: `python -m eval.gpu.ledger`.

XLA compiles the real decode loop from a model's sizes. Kernel launches, bytes, copies of a weight
or a KV cache, and waits for the host are counted in that program. Every time is an estimate. It
exits with 1 if a round has a copy or a wait.
"""

import argparse
import dataclasses
import math
import multiprocessing
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from ddtree_jax.decode import loop
from ddtree_jax.decode.sizing import Acceptance, Sizing
from ddtree_jax.layers.gated_delta import Recurrent
from ddtree_jax.ops.mesh import DATA, MODEL
from ddtree_jax.pallas import gpus
from eval.gpu import models
from eval.gpu.absent import absent_device
from eval.gpu.ledger_costs import RATES, Costs, Load, costs_of, total
from eval.gpu.ledger_hlo import Launch, Program

CONFIGS = {
    "Qwen3-8B": models.MODELS["Qwen3-8B"],
    "Qwen3-30B-A3B": models.MODELS["Qwen3-30B-A3B"],
    "Qwen3.6-27B-NVFP4": models.MODELS["Qwen3.6-27B"] | models.NVFP4,
}
ATTENTION = {"H100": "sm90", "B200": "sm100", "RTX_PRO_6000": "sm120"}

_HEADER = (
    "| GPU | model | sampling | launches, plain step | launches, round | GB read | GB written "
    "| copies | waits | graphs | estimated ms, plain step | estimated ms, round "
    "| estimated plain steps |\n|---|---|---" + "|--:" * 10 + "|"
)


class Case(NamedTuple):
    """A round of sequences with `context` tokens each. A budget of 0 is plain decoding.

    The KV caches are `paged` in an engine, and contiguous in the public round. With `tokens`,
    the trees are sized in each round, and share a forward pass of that many flat tokens.
    """

    config: dict[str, Any]
    attention: str
    sampling: str = "greedy"
    shape: str = "best-first"
    budget: int = 63
    context: int = 8192
    drafter_layers: int = 5
    paged: bool = True
    rows: int = 1
    tokens: int | None = None


class Compiled(NamedTuple):
    """The kernel launches of one compiled round.

    Attributes:
        hoisted: Copies that XLA moved out of the loop, which run once for each call of it.
        graphs: The number of CUDA graphs that the round is split into.
    """

    launches: list[Launch]
    hoisted: list[Launch]
    graphs: int
    load: Load

    @property
    def faults(self) -> list[Launch]:
        return [x for x in self.launches if x.is_copy or x.kind == "wait"] + self.hoisted


def compile_round(device: Any, case: Case, depth: int) -> Compiled:
    """Compiles the decode loop with only the target's first `depth` layers."""
    mesh = Mesh([[device]], (DATA, MODEL))
    target, drafter = models.abstract_pair(case.config, mesh, case.attention, case.drafter_layers)
    target = target.replace(layers=target.layers[:depth])
    features = tuple(layer % depth for layer in drafter.config.feature_layers)
    drafter = drafter.replace(config=dataclasses.replace(drafter.config, feature_layers=features))
    shape = models.shape_of(case.shape, case.budget)
    pair = (target, drafter if case.budget else None)
    state = models.abstract_state(*pair, case.context, case.rows, case.sampling, case.paged)
    if case.tokens:
        sizing = Sizing(np.ones(case.tokens + 1, np.float32), Acceptance.empty())
        state = state.replace(sizing=sizing)
    pair = (target, models.as_run(target, drafter) if case.budget else None)
    with tempfile.TemporaryDirectory() as folder, jax.default_device(device):
        lowered = jax.jit(loop.run, donate_argnames="state").lower(*pair, state, shape)
        text = lowered.compile({"xla_dump_to": folder}).as_text()
        dumps = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        # The loop's body is indented; what follows it runs once for each call.
        bodies = (re.split(r"\n(?=\d)", d.read_text().partition("body:")[2])[0] for d in dumps)
        graphs = sum(body.count("kCommandBuffer") for body in bodies)

    states = frozenset(each.state.size for each in state.cache if isinstance(each, Recurrent))
    program, experts = Program(text, states), case.config.get("num_experts", 0)
    # Assumes that tokens choose their experts at random. In real text, neighbours share more.
    missed = (1 - case.config["num_experts_per_tok"] / experts) if experts else 0
    load = Load(case.context, state.capacity, experts, 1 - missed ** (case.budget + 1))
    return Compiled(program.round(), [x for x in program.preamble() if x.is_copy], graphs, load)


class Entry(NamedTuple):
    """The costs for the whole model, and the `compiled` round with few layers that they scale."""

    costs: Costs
    compiled: Compiled


def entries(
    device: Any, gpu: str, case: Case, samplings: Sequence[str], whole: bool
) -> Iterator[Entry]:
    """Yields an entry for each sampling mode.

    Unless `whole`, only a few layers are compiled. The cost of the rest is extrapolated, once, from
    a model with twice as many.
    """
    depth = case.config["num_hidden_layers"]
    few = depth if whole else 4 if "linear_num_key_heads" in case.config else 2

    def entry(sampling: str, layers: int) -> Entry:
        compiled = compile_round(device, case._replace(sampling=sampling), layers)
        costs = total(compiled.launches, compiled.load, RATES[gpu])
        return Entry(costs + Costs(copies=len(compiled.hoisted), graphs=compiled.graphs), compiled)

    rest = Costs() if whole else None
    for sampling in samplings:
        costs, compiled = entry(sampling, few)
        if rest is None:
            rest = (entry(sampling, 2 * few).costs - costs) * ((depth - few) / few)
        yield Entry(costs + rest, compiled)


def _listing(compiled: Compiled, gpu: str) -> Iterator[str]:
    for launch in compiled.launches:
        costs = costs_of(launch, compiled.load, RATES[gpu])
        yield (
            f"{costs.seconds * 1e6:8.1f} us (estimated) {costs.read / 1e6:8.2f} MB read "
            f"{costs.written / 1e6:7.2f} written {launch.times:3}x {launch.kind:8}"
            f"{launch.name:40}{launch.origin.partition('body/')[2]}"
        )


def _report(gpu: str, options: argparse.Namespace) -> None:
    device, faults = absent_device(getattr(gpus, gpu)), set()
    for name in options.models:
        attention = options.attention or ATTENTION[gpu]
        case = Case(CONFIGS[name], attention, "", options.shape, options.budget, options.context)
        steps, rounds = (
            entries(device, gpu, each, options.samplings, options.whole)
            for each in (case._replace(budget=0), case)
        )
        for sampling, plain, tree in zip(options.samplings, steps, rounds, strict=True):
            both = plain.costs + tree.costs
            cells = [
                *(gpu.replace("_", " "), name, sampling),
                *(math.ceil(each.costs.launches) for each in (plain, tree)),
                *(f"{size / 1e9:.1f}" for size in (tree.costs.read, tree.costs.written)),
                *map(math.ceil, (both.copies, both.waits, tree.costs.graphs)),
                *(f"{each.costs.seconds * 1e3:.1f}" for each in (plain, tree)),
                f"{tree.costs.seconds / plain.costs.seconds:.2f}",
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            for each in (plain, tree):
                faults |= {f"{name}: {x.name}, from {x.origin}" for x in each.compiled.faults}
                if options.list:
                    print("", *_listing(each.compiled, gpu), sep="\n", flush=True)
    if faults:
        raise SystemExit("\n  ".join([f"copies and waits on the {gpu}:", *sorted(faults)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, known in (("gpus", RATES), ("models", CONFIGS), ("samplings", models.SAMPLINGS)):
        parser.add_argument(f"--{flag}", nargs="+", choices=list(known), default=list(known))
    parser.add_argument(
        "--attention", choices=["xla", *gpus.KERNELS], help="default: the GPU's own"
    )
    for flag in ("shape", "budget", "context"):
        default = Case._field_defaults[flag]
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    parser.add_argument("--whole", action="store_true", help="compile every layer, not a few")
    parser.add_argument("--list", action="store_true", help="print each compiled launch")
    options = parser.parse_args()

    # A program from the cache would leave no dump.
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
    print(_HEADER, flush=True)
    failed = False
    for gpu in options.gpus:
        process = multiprocessing.get_context("spawn").Process(target=_report, args=(gpu, options))
        process.start()
        process.join()
        failed |= process.exitcode != 0
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
