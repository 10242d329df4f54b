"""Acceptance length of the chain and of best-first trees on a prompt file.

The target answers once. The output never depends on the draft, so each shape's rounds follow
exactly from those answers and their features.
"""

from pathlib import Path

import numpy as np
import tyro

import ddtree_jax as dd
from ddtree_jax.cli import console
from ddtree_jax.decode.generation import in_order, updates
from ddtree_jax.files.prompts import read_prompts
from ddtree_jax.models.loading import DEFAULT_TARGET
from ddtree_jax.training import Batch, Document, pack_rows
from ddtree_jax.training.acceptance import acceptance_lengths
from ddtree_jax.training.features import training_layers

REPEAT_LENGTH = 8


def repeated_share(replies: list[dd.Reply]) -> float:
    """Of the runs of 8 tokens, how many their answer has had before. Loops inflate acceptance."""
    runs = [
        [tuple(ids[i : i + REPEAT_LENGTH]) for i in range(len(ids) - REPEAT_LENGTH + 1)]
        for ids in (reply.token_ids for reply in replies)
    ]
    return sum(len(each) - len(set(each)) for each in runs) / max(1, sum(map(len, runs)))


def with_every_anchor(reply: dd.Reply, length: int, anchors: int) -> Batch:
    assert reply.features is not None
    tokens = np.array(reply.prompt_ids + reply.token_ids)
    document = Document(tokens, np.arange(len(tokens)) >= len(reply.prompt_ids))
    features = np.pad(reply.features, [(0, length - len(reply.features)), (0, 0), (0, 0)])
    batch = pack_rows([[document]], length, anchors, np.random.default_rng(0))
    return batch._replace(features=features[None])


def main(
    prompts: Path,
    count: int = 48,
    budgets: tuple[int, ...] = (3, 7, 15, 63),
    max_new_tokens: int = 128,
    batch_size: int = 48,
    target: str = DEFAULT_TARGET,
    drafter: str | None = None,
) -> None:
    """Decodes the file's first `count` prompts greedily."""
    console.start_jax()
    model = dd.load_target(target)
    guesser = dd.load_drafter(drafter, model)
    layers = training_layers(guesser.config.feature_layers, model.config.depth)
    engine = dd.Engine(model, batch_size=batch_size, keep_features=layers)
    rows = read_prompts(prompts)[:count]
    requests = [dd.Request(row.prompt, max_new_tokens=max_new_tokens) for row in rows]
    replies = list(in_order(updates(engine, requests)))
    if failed := next((reply.error for reply in replies if reply.error), None):
        raise SystemExit(failed)

    length = max(len(reply.prompt_ids) + len(reply.token_ids) for reply in replies)
    batches = (with_every_anchor(reply, length, max_new_tokens) for reply in replies)
    shapes = {"chain": dd.Chain()} | {f"tree of {n}": dd.BestFirst(n) for n in budgets}
    for name, tau in acceptance_lengths(model, guesser, batches, shapes).items():
        console.write(f"{name}: tau {tau:.3f}\n")
    console.write(f"{repeated_share(replies):.1%} of the text repeats\n")


if __name__ == "__main__":
    with console.report():
        tyro.cli(main)
