"""The stage that times plain steps and rounds of a target with Qwen3-8B's sizes.

The weights are random, so a round commits one token; its time hardly depends on how many.
"""

import collections
import functools
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from ddtree_jax.decode.loop import run
from ddtree_jax.decode.state import State
from ddtree_jax.ops.attention.measure import median_seconds
from ddtree_jax.pallas import resolve_implementation
from ddtree_jax.pallas.cards import KERNELS, current_card
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import BestFirst
from eval.gpu import models
from eval.gpu.stage import Record, the_card

# A budget of 0 is a plain step.
_CASES = [(0, "greedy"), (63, "greedy"), (15, "greedy"), (0, "sampled"), (63, "sampled")]
_CONTEXT, _ROUNDS = 8192, 16


def _least_bytes(target: Target, state: State, context: int) -> int:
    """What a plain step must read: every weight but the embedding, and the live cache."""
    weights, cache = (sum(x.nbytes for x in jax.tree.leaves(t)) for t in (target, state.cache))
    embedding = 2 * target.config.vocab_size * target.config.hidden_size
    return weights - embedding + cache * context // state.capacity


def launches(call: Callable[[], Any], rounds: int) -> dict[str, tuple[float, float]]:
    """Each kernel's launches and seconds in a round, by the profiler; the costliest first."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(call())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    durations = collections.defaultdict(list)
    for plane in (plane for plane in profile.planes if "GPU" in plane.name):
        for line in (line for line in plane.lines if line.name.startswith("Stream")):
            for event in line.events:
                durations[event.name.rstrip("0123456789_")[:80]].append(event.duration_ns * 1e-9)
    ranked = sorted(durations.items(), key=lambda item: -sum(item[1]))
    return {name: (len(each) / rounds, sum(each) / rounds) for name, each in ranked}


def measure(rehearsal: bool) -> Iterator[Record]:
    config, context, rounds, cases = models.QWEN3_8B, _CONTEXT, _ROUNDS, _CASES
    if rehearsal:
        config, context, rounds, cases = models.TINY, 16, 1, [(0, "greedy"), (3, "greedy")]
    card = current_card()
    kernels = (name for name, majors in KERNELS.items() if card is None or card.major in majors)
    heads = [(config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"])]
    name = resolve_implementation(next(kernels, "xla"), heads=heads, nodes=64, dtype=models.DTYPE)
    target, drafter = models.random_pair(config, name)

    def start(budget: int, sampling: str) -> tuple[Any, ...]:
        pair = (target, drafter if budget else None)
        return *pair, models.midway(*pair, context, sampling=sampling)

    def lower(budget: int, sampling: str) -> Any:
        shape = BestFirst(budget=budget) if budget else None
        loop = functools.partial(run, shape=shape, max_rounds=rounds)
        return jax.jit(loop, donate_argnums=2).lower(*start(budget, sampling))

    def caller(loop: Any, budget: int, sampling: str) -> Callable[[], Any]:
        *pair, state = start(budget, sampling)

        def call() -> Any:
            nonlocal state
            state = loop(*pair, state)
            return state.sequences.running

        return call

    lowered = [lower(*case) for case in cases]
    least_bytes = _least_bytes(target, start(0, "greedy")[-1], context)
    with the_card():
        with ThreadPoolExecutor(len(cases)) as pool:
            loops = list(pool.map(lambda program: program.compile(), lowered))
        for loop, (budget, sampling) in zip(loops, cases, strict=True):
            call = caller(loop, budget, sampling)
            record: Record = {"budget": budget, "sampling": sampling, "attention": name}
            record |= {"context": context, "least_bytes": least_bytes}
            if not rehearsal:
                record["seconds"] = median_seconds(call, jax.block_until_ready) / rounds
            if not call().all():
                raise RuntimeError("the row ended, so its time would mean nothing")
            yield record
        # Last, since the profiler slows every later launch.
        for loop, (budget, sampling) in zip(loops, cases, strict=True):
            profile = launches(caller(loop, budget, sampling), rounds)
            yield {"budget": budget, "sampling": sampling, "launches": profile}
