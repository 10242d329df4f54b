"""Decode speed at batch 1: our three methods and transformers, interleaved prompt by prompt."""

import functools
import random
import statistics
from collections.abc import Callable
from pathlib import Path

import tyro
from torch_peer import TorchPeer

import ddtree_jax as dd
from ddtree_jax.cli import console
from ddtree_jax.decode.generation import updates
from ddtree_jax.decode.request import prepare
from ddtree_jax.files.prompts import read_prompts
from ddtree_jax.models.loading import DEFAULT_TARGET

# An answer's tokens, and the seconds from its first token to its last.
Timed = tuple[list[int], float]
Decoder = Callable[[list[int], int], Timed]


def ours(engine: dd.Engine, prompt: list[int], limit: int) -> Timed:
    *_, last = updates(engine, [dd.Request(prompt, max_new_tokens=limit)])
    assert last.reply
    return last.reply.token_ids, last.reply.decode_seconds


def theirs(peer: TorchPeer, target: str, dtype: str, prompt: list[int], limit: int) -> Timed:
    reply = peer.ask(target=target, dtype=dtype, input_ids=prompt, limit=limit)
    return reply["token_ids"], reply["seconds"]


def speed(runs: list[Timed]) -> float:
    return sum(len(tokens) - 1 for tokens, _ in runs) / sum(seconds for _, seconds in runs)


def report(results: dict[str, list[Timed]]) -> None:
    plain = results["plain"]
    print("| decoder | tokens/s | ratio to `plain` | median and range by prompt | same tokens |")
    print("|---|---|---|---|---|")
    for name, runs in results.items():
        pairs = list(zip(runs, plain, strict=True))
        ratios = [speed([run]) / speed([base]) for run, base in pairs]
        same = sum(run[0] == base[0] for run, base in pairs)
        print(
            f"| {name} | {speed(runs):.1f} | {speed(runs) / speed(plain):.2f} | "
            f"{statistics.median(ratios):.2f}, {min(ratios):.2f} to {max(ratios):.2f} | "
            f"{same} of {len(runs)} |"
        )


def main(
    prompts: Path,
    count: int = 8,
    max_new_tokens: int = 128,
    torch_python: str | None = None,
    torch_dtypes: tuple[str, ...] = ("float32", "bfloat16"),
    target: str = DEFAULT_TARGET,
    drafter: str | None = None,
) -> None:
    """Times the file's first `count` prompts. Run it with nothing else running.

    Args:
        torch_python: The interpreter of an environment with torch and transformers.
    """
    console.start_jax()
    model = dd.load_target(target)
    pair = (model, dd.load_drafter(drafter, model))
    decoders: dict[str, Decoder] = {
        name: functools.partial(ours, dd.Engine(*pair, tree=tree))
        for name, tree in {"plain": None, "chain": dd.Chain(), "tree": "auto"}.items()
    }
    peer = TorchPeer(torch_python) if torch_python else None
    for dtype in torch_dtypes if peer else ():
        decoders[f"transformers, {dtype}"] = functools.partial(theirs, peer, target, dtype)

    def ids(prompt: object) -> list[int]:
        return list(prepare(model, dd.Request(prompt)).prompt_ids)

    for decoder in decoders.values():
        decoder(ids("Count to ten."), 8)
    results: dict[str, list[Timed]] = {name: [] for name in decoders}
    for number, row in enumerate(read_prompts(prompts)[:count]):
        for name in random.Random(number).sample(list(decoders), len(decoders)):
            results[name].append(decoders[name](ids(row.prompt), max_new_tokens))
        speeds = ", ".join(f"{name} {speed(runs[-1:]):.1f}" for name, runs in results.items())
        console.say(f"prompt {number + 1} of {count}: {speeds}")
    if peer:
        peer.close()
    report(results)


if __name__ == "__main__":
    with console.report():
        tyro.cli(main)
