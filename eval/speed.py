"""Decode speed at batch 1: this project and its peers, interleaved prompt by prompt."""

import contextlib
import functools
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import llama_peer
import numpy as np
import tyro
from torch_peer import TorchPeer

import ddtree_jax as dd
from ddtree_jax.cli import console
from ddtree_jax.drafters.loading import find_drafter
from ddtree_jax.engine.generation import updates
from ddtree_jax.engine.request import prepare
from ddtree_jax.evaluation.table import Table
from ddtree_jax.files.prompts import read_prompts
from ddtree_jax.targets.loading import DEFAULT_TARGET

# Takes `input_ids` and a `limit`. Gives `token_ids`, and the `seconds` from the first to the last.
Decoder = Callable[..., dict[str, Any]]
# A row of the table, and its decoder in each setting. Only the fastest setting runs.
Entrant = tuple[str, dict[str, Decoder]]

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = sorted({max(1, CORES // 2), CORES})
DTYPES = ("float32", "bfloat16")
TUNING_PROMPT = "A shop sells 14 pens a day at $3 each. How much does it take in a week? Explain."


def ours(target: str, drafter: str, dtypes: tuple[str, ...]) -> Iterator[Entrant]:
    def decode(engine: dd.Engine, input_ids: list[int], limit: int) -> dict[str, Any]:
        *_, last = updates(engine, [dd.Request(input_ids, max_new_tokens=limit)])
        assert last.reply
        return {"token_ids": last.reply.token_ids, "seconds": last.reply.decode_seconds}

    for dtype in dtypes:
        model = dd.load_target(target, dtype=dtype)
        pair = (model, dd.load_drafter(drafter, model))
        for name, tree in {"plain": None, "chain": dd.Chain(), "tree": "auto"}.items():
            decoder = functools.partial(decode, dd.Engine(*pair, tree=tree))
            yield f"`{name}`, {dtype}", {"": decoder}


def in_torch(peer: TorchPeer, target: str, drafter: str) -> Iterator[Entrant]:
    for name, options in {
        "transformers": {},
        "transformers, prompt lookup": {"lookup": 7},
        "the `dflash` package": {"drafter": drafter},
    }.items():
        ask = functools.partial(peer.ask, target=target, **options)
        yield (
            name,
            {
                f"{dtype}, {threads} threads": functools.partial(ask, dtype=dtype, threads=threads)
                for dtype in DTYPES
                for threads in THREADS
            },
        )


def in_llama(server: str, target: str, stack: contextlib.ExitStack) -> Iterator[Entrant]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def settings(kind: str, *flags: str) -> dict[str, Decoder]:
        peers = {n: llama_peer.LlamaPeer(server, folder / kind, n, *flags) for n in THREADS}
        for peer in peers.values():
            stack.callback(peer.close)
        return {f"{threads} threads": peer.ask for threads, peer in peers.items()}

    for kind in llama_peer.TYPES:
        llama_peer.write_gguf(target, kind, folder / kind)
        yield f"llama.cpp, {kind}", settings(kind)
    yield "llama.cpp, Q8_0, n-gram speculation", settings("Q8_0", *llama_peer.NGRAM_SPECULATION)


def speed(runs: list[dict[str, Any]]) -> float:
    return sum(len(run["token_ids"]) - 1 for run in runs) / sum(run["seconds"] for run in runs)


def fastest(settings: dict[str, Decoder], prompt: list[int]) -> str:
    for decoder in settings.values():
        decoder(input_ids=prompt, limit=3)
    return max(settings, key=lambda name: speed([settings[name](input_ids=prompt, limit=20)]))


def bytes_read_per_second() -> float:
    """The best of several passes of all cores over more memory than any cache holds."""
    parts, seconds = np.split(np.ones(CORES << 25, np.uint64), CORES), []
    with ThreadPoolExecutor(CORES) as pool:
        for _ in range(9):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - started)
    return sum(part.nbytes for part in parts) / min(seconds)


def table(results: dict[str, dict[str, list[dict[str, Any]]]]) -> Table:
    """The first decoder is the one that the others are compared with."""
    base, rows = next(iter(results.values())), []
    for name, runs in results.items():
        cells = [f"{speed(runs[f]):.1f} ({speed(runs[f]) / speed(base[f]):.2f})" for f in base]
        pairs = [pair for file in base for pair in zip(runs[file], base[file], strict=True)]
        same = sum(run["token_ids"] == first["token_ids"] for run, first in pairs)
        rows.append([name, *cells, f"{same} of {len(pairs)}"])
    return Table(["tokens/s (ratio to the first row)", *base, "same tokens"], rows)


def main(
    prompts: list[Path],
    counts: tuple[int, ...] = (8,),
    max_new_tokens: int = 128,
    dtypes: tuple[str, ...] = ("float32",),
    torch_python: str | None = None,
    llama_server: str | None = None,
    target: str = DEFAULT_TARGET,
    drafter: str | None = None,
) -> None:
    """Run it with nothing else running.

    Args:
        counts: How many of each file's first prompts; the last count serves the remaining files.
        dtypes: Of this project's arithmetic. A peer gets its own fastest.
        torch_python: The interpreter of an environment with torch, transformers and dflash.
        llama_server: llama.cpp's `llama-server` program.
    """
    console.start_jax()
    model, drafter = dd.load_target(target), str(find_drafter(drafter, target))

    def ids(prompt: Any) -> list[int]:
        return list(prepare(model, dd.Request(prompt)).prompt_ids)

    with contextlib.ExitStack() as stack:
        entrants = list(ours(target, drafter, dtypes))
        if torch_python:
            peer = stack.enter_context(contextlib.closing(TorchPeer(torch_python)))
            entrants += in_torch(peer, target, drafter)
        if llama_server:
            entrants += in_llama(llama_server, target, stack)
        decoders = {}
        for name, settings in entrants:
            console.say(f"Warming up {name}")
            setting = fastest(settings, ids(TUNING_PROMPT))
            decoders[f"{name}, {setting}" if setting else name] = settings[setting]

        results: dict[str, dict[str, list[dict[str, Any]]]] = {name: {} for name in decoders}
        for path, count in zip(prompts, counts + counts[-1:] * len(prompts), strict=False):
            for number, row in enumerate(read_prompts(path)[:count]):
                console.say(f"{path.name}: prompt {number + 1} of {count}")
                for name in random.Random(number).sample(list(decoders), len(decoders)):
                    run = decoders[name](input_ids=ids(row.prompt), limit=max_new_tokens)
                    results[name].setdefault(path.name, []).append(run)
    print(f"{table(results)}\n\nMemory is read at {bytes_read_per_second() / 1e9:.1f} GB/s.")


if __name__ == "__main__":
    with console.report():
        tyro.cli(main)
