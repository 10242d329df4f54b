"""Throughput and latency against concurrency, for plain decoding and each policy.

Run it with nothing else running.
"""

import collections
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from race import Contestant, Result, race

import ddtree_jax as dd
from ddtree_jax.cli import console
from ddtree_jax.drafters.kinds import declare
from ddtree_jax.engine.generation import updates
from ddtree_jax.engine.policies import Adaptive, BatchThreshold, FixedBudget
from ddtree_jax.files import write_atomically
from ddtree_jax.files.prompts import read_prompts
from ddtree_jax.layers.skeleton import Scope, initialise
from ddtree_jax.plots import style
from ddtree_jax.targets.loading import DEFAULT_TARGET

UNTRAINED = "adaptive, random drafter"


def table(results: list[Result]) -> str:
    lines = [
        "| batch | policy | decode tokens/s | to the best fixed | to plain | overall tokens/s "
        "| first token, s | between tokens, ms |",
        "|--:|---|--:|--:|--:|--:|--:|--:|",
    ]
    for result in results:
        rivals = {r["policy"]: r["decode"] for r in results if r["batch"] == result["batch"]}
        best = max(x for name, x in rivals.items() if name.startswith(("plain", "chain", "tree")))
        first, between = result["first_token"], result["between_tokens"]
        lines.append(
            f"| {result['batch']} | {result['policy']} | {result['decode']:.1f} "
            f"| {result['decode'] / best:.2f} | {result['decode'] / rivals['plain']:.2f} "
            f"| {result['overall']:.1f} | {first[0]:.1f}, {first[1]:.1f} "
            f"| {between[0] * 1e3:.0f}, {between[1] * 1e3:.0f} |"
        )
    return "\n".join(lines)


def draw(results: list[Result], path: Path) -> None:
    figure, [[speed, ratio, latency]] = style.panels(1, 3)
    plain = {r["batch"]: r["decode"] for r in results if r["policy"] == "plain"}
    for index, name in enumerate(dict.fromkeys(r["policy"] for r in results)):
        own = [r for r in results if r["policy"] == name]
        look = style.series(index) | {"label": name}
        if name == UNTRAINED:
            look |= {"color": style.GREY, "linestyle": "--"}
        sizes = [r["batch"] for r in own]
        speed.plot(sizes, [r["decode"] for r in own], **look)
        ratio.plot(sizes, [r["decode"] / plain[r["batch"]] for r in own], **look)
        latency.plot(sizes, [r["between_tokens"][0] * 1e3 for r in own], **look)
    labels = ("decode tokens/s", "ratio to plain decoding", "median ms between tokens")
    for axes, label in zip((speed, ratio, latency), labels, strict=True):
        axes.set_xscale("log", base=2)
        axes.set_xticks(list(plain), map(str, plain))
        axes.set(xlabel="batch size", ylabel=label, ylim=(0, None))
    style.legend(figure)
    style.save(figure, path)


def main(
    prompts: Path,
    output: Path,
    batch_sizes: tuple[int, ...] = (1, 2, 4, 8, 16, 32),
    budgets: tuple[int, ...] = (3, 7, 15),
    threshold: int = 4,
    fewest_requests: int = 8,
    max_new_tokens: int = 64,
    arrivals_per_second: float | None = None,
    shape: str = "shortlist",
    target: str = DEFAULT_TARGET,
    drafter: str | None = None,
) -> None:
    """Answers the file's first prompts, enough to fill each batch.

    Args:
        output: A JSON file, with a plot beside it. Batch sizes that it holds are not run again.
        fewest_requests: For a small batch, whose run would else be too short to outlast the noise.
        budgets: Of the fixed trees. The threshold rule uses the middle one.
        arrivals_per_second: Requests arrive at random at this rate; all at once if left out.
        shape: Of all trees. One with n-grams would make up for the drafter of random weights.
    """
    console.start_jax()
    model = dd.load_target(target)
    trained = dd.load_drafter(drafter, model)
    with tempfile.TemporaryDirectory() as folder:  # so that it has the types of a loaded drafter
        skeleton = declare(type(trained), trained.config, trained.metadata, Scope(model.mesh))
        random = initialise(skeleton, 0, model.mesh, model.dtype)
        dd.save_drafter(random.started(model, np.zeros(model.config.vocab_size)), folder)
        untrained = dd.load_drafter(folder, model)
    rule = BatchThreshold(threshold, FixedBudget(budgets[len(budgets) // 2]))

    def entrant(drafter: Any, **options: Any) -> Callable[[int], dd.Engine]:
        return lambda size: dd.Engine(model, drafter, batch_size=size, **{"tree": shape} | options)

    entrants = {
        "plain": entrant(None),
        "chain": entrant(trained, tree=dd.Chain()),
        **{f"tree of {n}": entrant(trained, policy=FixedBudget(n)) for n in budgets},
        f"threshold of {threshold}": entrant(trained, policy=rule),
        "adaptive": entrant(trained, policy=Adaptive()),
        UNTRAINED: entrant(untrained),
    }
    rows = read_prompts(prompts)
    results: list[Result] = json.loads(output.read_text()) if output.exists() else []
    for size in sorted(set(batch_sizes) - {r["batch"] for r in results}):
        console.say(f"batch size {size}")
        # As on a machine that has been used before: programs have run, and costs are on file.
        for make in entrants.values():
            list(updates(make(size), [dd.Request([1], max_new_tokens=6, stop_ids=())] * size, 1))
        count = max(size, fewest_requests)
        requests = [dd.Request(row.prompt, max_new_tokens=max_new_tokens) for row in rows[:count]]
        times = np.zeros(count)
        if arrivals_per_second:
            times = np.random.default_rng(0).exponential(1 / arrivals_per_second, count).cumsum()
        contestants = {
            name: Contestant(make(size), collections.deque(zip(times, requests, strict=True)))
            for name, make in entrants.items()
        }
        race(list(contestants.values()))
        results += [{"batch": size, "policy": n, **c.result()} for n, c in contestants.items()]
        results.sort(key=lambda result: result["batch"])
        write_atomically(output, json.dumps(results, indent=1) + "\n")
    draw(results, output.with_suffix(".png"))
    print(table(results))


if __name__ == "__main__":
    with console.report():
        tyro.cli(main)
