"""Short runs that each change one thing in the bundled drafter's recipe, and their table."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tyro

import ddtree_jax as dd
from ddtree_jax.cli import console
from ddtree_jax.drafters.tree_choice import for_drafting
from ddtree_jax.evaluation import Recording, Replay, fit
from ddtree_jax.evaluation.recorded.recording import RecordedAnswer
from ddtree_jax.evaluation.recorded.replay import Outcome
from ddtree_jax.evaluation.recorded.states import answer, states_along
from ddtree_jax.targets.target import Target
from ddtree_jax.text.prompt_files import read_prompts
from ddtree_jax.training import read_recipe, train
from ddtree_jax.training.data.corpus import read_documents
from ddtree_jax.tree import NGram, Shortlist

RECIPE = Path(__file__).parent / "bundled.toml"
BUDGET, ANSWER_LENGTH = 15, 128
SHORT = "batch.short_block"  # An override cannot unset it.
BASE: dict[str, Any] = {
    **{"steps": 100, "batch.accumulate": 6, "batch.anchors": 96, "optimiser.warmup": 0.04},
    "drafter.causal": False,
}
CHANGES: dict[str, dict[str, Any]] = {
    "none": {},
    "dflash2": {"drafter.kind": "dflash2", "drafter.selector_rank": 16},
    "short-block": {SHORT: 4, "drafter.causal": True, "steps": 135},
}


def outcomes(target: Target, run: Path, corpus: Path, replies: Sequence[dd.Reply]) -> list[Outcome]:
    """Fits the `ngram` shape on half of the answers, and replays it and best-first on the rest."""
    drafter = dd.load_drafter(run, target)
    quick, layers = for_drafting(target, drafter), drafter.config.feature_layers
    answers = [
        RecordedAnswer(r.prompt_ids, r.token_ids, states_along(target, quick, r, layers))
        for r in replies
    ]
    one, other = (Recording(tuple(answers[first::2])) for first in (0, 1))
    fitted = fit(target, drafter, [one], read_documents(corpus, target), shortlist=True)
    shapes = [Shortlist(), NGram(fitted=fitted)]
    return Replay(target, drafter, other, quiet=True).sweep(shapes, [BUDGET])


def main(
    prompts: Path,
    tuning: Path,
    output: Path = Path("runs/compare"),
    changes: tuple[str, ...] = tuple(CHANGES),
) -> None:
    """Prints each change's tau, and its ratio to the first one's with an interval.

    Args:
        prompts: The file of prompts to train on.
        tuning: The file of prompts to measure on.
    """
    console.start_jax()
    recipe_with = functools.partial(read_recipe, RECIPE, prompts=[str(prompts)], **BASE)
    usual: Any = recipe_with()
    target = dd.load_target(usual.target, weights=usual.corpus.weights)
    requests = [dd.Request(x.prompt, max_new_tokens=ANSWER_LENGTH) for x in read_prompts(tuning)]
    replies = list(answer(target, requests, usual.drafter.feature_layers, usual.corpus.batch_size))
    console.write(
        "| change | shortlist's tau | ratio | ngram's tau | ratio |\n|---|--:|--:|--:|--:|\n"
    )
    first = None
    for name in changes:
        recipe = recipe_with(**CHANGES[name])
        batch = dataclasses.replace(recipe.batch, short_block=CHANGES[name].get(SHORT))
        run = train(dataclasses.replace(recipe, batch=batch), output / name, fit=False)
        own = outcomes(target, run, Path(usual.corpus.folder), replies)
        first = first or own
        cells = [f"{x.tau:.2f} | {x.gain_over(y):.3f}" for x, y in zip(own, first, strict=True)]
        console.write(f"| {name} | {' | '.join(cells)} |\n")


if __name__ == "__main__":
    with console.report():
        tyro.cli(main)
