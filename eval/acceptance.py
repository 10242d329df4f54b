"""Acceptance length of the chain and of best-first trees, by decoding a prompt file."""

from pathlib import Path

import tyro

import ddtree_jax as dd
from ddtree_jax.cli import console
from ddtree_jax.decode.reply import acceptance_length
from ddtree_jax.files.prompts import read_prompts
from ddtree_jax.models.loading import DEFAULT_TARGET

REPEAT_LENGTH = 8


def repeated_share(replies: list[dd.Reply]) -> float:
    """Of the runs of 8 tokens, how many their answer has had before. Loops inflate acceptance."""
    runs = [
        [tuple(ids[i : i + REPEAT_LENGTH]) for i in range(len(ids) - REPEAT_LENGTH + 1)]
        for ids in (reply.token_ids for reply in replies)
    ]
    return sum(len(each) - len(set(each)) for each in runs) / max(1, sum(map(len, runs)))


def main(
    prompts: Path,
    count: int = 48,
    budgets: tuple[int, ...] = (15,),
    max_new_tokens: int = 128,
    batch_size: int = 1,
    target: str = DEFAULT_TARGET,
    drafter: str | None = None,
) -> None:
    """Decodes the file's first `count` prompts greedily."""
    console.start_jax()
    model = dd.load_target(target)
    pair = (model, dd.load_drafter(drafter, model))
    texts = [row.prompt for row in read_prompts(prompts)[:count]]
    shapes = {f"tree of {n}": dd.BestFirst(n) for n in budgets} | {"chain": dd.Chain()}
    first: list[dd.Reply] = []
    for name, tree in shapes.items():
        replies = dd.generate(
            *pair, texts, tree=tree, batch_size=batch_size, max_new_tokens=max_new_tokens
        )
        first = first or replies
        same = sum(a.token_ids == b.token_ids for a, b in zip(replies, first, strict=True))
        console.write(
            f"{name}: tau {acceptance_length(replies):.3f}; {same} of {len(replies)} answers as in "
            f"the first line; {repeated_share(replies):.1%} of the text repeats\n"
        )


if __name__ == "__main__":
    with console.report():
        tyro.cli(main)
