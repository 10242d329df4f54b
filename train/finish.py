"""The last step for the bundled drafter: narrower MLPs, a shortlist, and softer scores."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import ddtree_jax as dd
from ddtree_jax.cli import console
from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.kinds import config_json, declare, parse_config
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.targets.target import Target
from ddtree_jax.training import Batch, Objective, pack_rows
from ddtree_jax.training.batches import Vocabulary
from ddtree_jax.training.corpus import Corpus
from ddtree_jax.training.setup import with_shortlist
from ddtree_jax.training.step import score_batch

ROW_LENGTH, ANCHORS = 256, 48


def mlp_weight(layer: int, part: str) -> str:
    return f"layers.{layer}.mlp.{part}_proj.weight"


@jax.jit
def sensitivity(target: Target, drafter: Drafter, batch: Batch) -> jax.Array:
    """The square of the loss's slope in the scale of each column of each layer."""

    def loss(scales: jax.Array) -> jax.Array:
        tensors = drafter.names.published(drafter)
        for layer, scale in enumerate(scales):
            tensors[mlp_weight(layer, "down")] *= scale
        scaled, objective = drafter.names.assembled(drafter, tensors), Objective()
        losses, weights = objective.loss(score_batch(target, scaled, batch, objective))
        return (losses * weights).sum()

    stack = drafter.config.stack
    return jnp.square(jax.grad(loss)(jnp.ones((stack.depth, stack.mlp_size))))


def main(
    drafter: Path,
    corpus: Path,
    output: Path,
    mlp_size: int = 1408,
    candidates: int = 32,
    temperature: float = 1.25,
    documents: int = 24,
) -> None:
    """For a DFlash2 drafter of the default target.

    Args:
        corpus: The folder of its corpus.
        mlp_size: Keeps the columns that the loss depends on most.
        candidates: How many tokens of each slot the selector scores.
        temperature: Divides all scores. A softmax over only the candidates is too sure of them.
        documents: How many of the corpus judge the columns.
    """
    console.start_jax()
    target = dd.load_target(dtype="float32")
    wide = dd.load_drafter(drafter, target)
    shards = [path.stem for path in sorted(corpus.glob("*.safetensors"))]
    answers = Corpus.open(corpus, shards, target.config.vocab_size)
    raw = config_json(wide) | {"intermediate_size": mlp_size}
    raw["dflash_config"]["selector_top_k"] = candidates
    narrow = with_shortlist(target, declare(*parse_config(raw), Scope(target.mesh)), answers.counts)

    ids, random = np.array(narrow.metadata.shortlist, np.int32), np.random.default_rng(0)
    frequent = Vocabulary(ids, np.zeros(len(ids), np.float32))
    batches = (pack_rows([[answers[n]]], ROW_LENGTH, ANCHORS, random) for n in range(documents))
    needed = sum(sensitivity(target, wide, b._replace(vocabulary=frequent)) for b in batches)

    tensors = wide.tensors()
    for layer, need in enumerate(needed):
        kept = np.sort(np.argsort(-need)[:mlp_size])
        for part, axis in (("gate", 0), ("up", 0), ("down", 1)):
            tensors[mlp_weight(layer, part)] = tensors[mlp_weight(layer, part)].take(kept, axis)
    # Both the logits and the selector's scores are linear in the final states.
    tensors["norm.weight"] /= temperature
    dd.save_drafter(narrow.names.assembled(narrow, tensors), output)


if __name__ == "__main__":
    with console.report():
        tyro.cli(main)
