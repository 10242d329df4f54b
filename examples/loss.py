"""A loss of one's own, which sees both models' logits and hidden states.

Run it to train a small DFlash drafter with it. Or use it from the command:

    ddtree train --recipe examples/recipe.toml --set loss.function=examples/loss.py:overlap \
        --output runs/overlap
"""

import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

from ddtree_jax.training import Scores, read_recipe, train


def overlap(scores: Scores) -> tuple[jax.Array, jax.Array]:
    """Each slot's loss and its weight, both of `[rows, blocks, slots]`."""
    # The whole logits are `scores.drafter.whole()` and `scores.target.whole()`. This takes both
    # models' log-probabilities a block of the vocabulary at a time, in far less memory.
    shared = scores.sum_over_vocabulary(lambda ours, theirs: jnp.exp(jnp.minimum(ours, theirs)))
    distance = optax.cosine_distance(scores.drafter.hidden, scores.target.hidden, epsilon=1e-6)
    losses = scores.cross_entropy + (1 - shared) + 0.1 * distance
    return losses, 0.8 ** jnp.arange(losses.shape[-1])


def main() -> None:
    here = Path(__file__).parent
    sizes = {"drafter.layers": 1, "drafter.mlp_size": 256, "drafter.block_size": 4}
    recipe = read_recipe(here / "recipe.toml", prompts=[str(here / "prompts.txt")], **sizes)
    with tempfile.TemporaryDirectory() as run:
        train(recipe, run, loss=overlap)
        first, *_, last = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    print(f"The loss went from {first['loss']:.2f} to {last['loss']:.2f} in {last['step']} steps.")


if __name__ == "__main__":
    main()
