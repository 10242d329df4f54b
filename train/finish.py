"""The last step for the bundled drafter: narrower MLPs, a shortlist, and softer scores."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import ddtree_jax as dd
from ddtree_jax.cli import console
from ddtree_jax.models.drafter import Drafter
from ddtree_jax.models.drafter_config import parse_drafter_config
from ddtree_jax.models.layers import Mlp
from ddtree_jax.models.target import Target
from ddtree_jax.training import Batch, Objective, pack_rows
from ddtree_jax.training.corpus import Corpus
from ddtree_jax.training.setup import with_shortlist
from ddtree_jax.training.step import score_batch

ROW_LENGTH, ANCHORS = 256, 48


def with_mlps(drafter: Drafter, mlps: list[Mlp]) -> Drafter:
    pairs = zip(drafter.layers, mlps, strict=True)
    return drafter.replace(layers=tuple(layer.replace(mlp=mlp) for layer, mlp in pairs))


@functools.partial(jax.jit, static_argnames="width")
def sensitivity(target: Target, drafter: Drafter, batch: Batch, width: int) -> jax.Array:
    """The square of the loss's slope in the scale of each column of each layer."""

    def loss(scales: jax.Array) -> jax.Array:
        mlps = [
            layer.mlp.replace(down=layer.mlp.down.replace(weight=layer.mlp.down.weight * scale))
            for layer, scale in zip(drafter.layers, scales, strict=True)
        ]
        objective = Objective()
        losses, weights = objective.loss(
            score_batch(target, with_mlps(drafter, mlps), batch, objective)
        )
        return (losses * weights).sum()

    return jnp.square(jax.grad(loss)(jnp.ones((len(drafter.layers), width))))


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
    config = with_shortlist(wide.config, answers.counts)
    cheap, random = wide.restricted(target, config.shortlist), np.random.default_rng(0)
    batches = (pack_rows([[answers[n]]], ROW_LENGTH, ANCHORS, random) for n in range(documents))
    needed = sum(sensitivity(target, cheap, batch, config.stack.mlp_size) for batch in batches)

    mlps = []
    for layer, need in zip(wide.layers, needed, strict=True):
        kept, (gate, up, down) = np.sort(np.argsort(-need)[:mlp_size]), vars(layer.mlp).values()
        mlps.append(Mlp(gate.take(kept), up.take(kept), down.replace(weight=down.weight[:, kept])))
    raw = json.loads(config.text) | {"intermediate_size": mlp_size}
    raw["dflash_config"]["selector_top_k"] = candidates
    finished = with_mlps(wide, mlps).replace(
        # Both the logits and the selector's scores are linear in the final states.
        norm=wide.norm.replace(weight=wide.norm.weight / temperature),
        selector=wide.selector.replace(top_k=candidates),
        config=with_shortlist(parse_drafter_config(raw), answers.counts),
    )
    dd.save_drafter(finished, output)


if __name__ == "__main__":
    with console.report():
        tyro.cli(main)
