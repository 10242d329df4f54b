"""Acceptance length on held-out answers, by replay."""

from collections.abc import Iterable, Iterator, Mapping

import jax
import numpy as np
from jaxtyping import Array, Float

from ddtree_jax.evaluation.recording import Recording, Take
from ddtree_jax.evaluation.replay import Replay
from ddtree_jax.models.drafter import Drafter
from ddtree_jax.models.mesh import constrain
from ddtree_jax.models.target import Target
from ddtree_jax.training.batches import Batch
from ddtree_jax.training.step import draft_blocks, with_features
from ddtree_jax.tree import Shape


@jax.jit
def _states(
    target: Target, drafter: Drafter, batch: Batch
) -> Float[Array, "rows blocks slots hidden"]:
    hidden = draft_blocks(target, drafter, with_features(target, drafter, batch))
    return constrain(hidden, target.mesh)


def _takes(target: Target, drafter: Drafter, batch: Batch) -> Iterator[Take]:
    """Each run of successive anchors is one answer."""
    columns = (batch.tokens, batch.starts, batch.anchors, _states(target, drafter, batch))
    for tokens, starts, anchors, hidden in zip(*map(np.asarray, columns), strict=True):
        used = np.flatnonzero(anchors >= 0)
        for run in np.split(used, np.flatnonzero(np.diff(anchors[used]) != 1) + 1):
            if len(run):
                first, last = anchors[run[[0, -1]]]
                yield Take(tokens[starts[first] : first], tokens[first : last + 2], hidden[run])


def acceptance_lengths(
    target: Target, drafter: Drafter, batches: Iterable[Batch], shapes: Mapping[str, Shape]
) -> dict[str, float]:
    """Tokens over rounds, for batches that have every possible anchor."""
    takes = tuple(take for batch in batches for take in _takes(target, drafter, batch))
    outcomes = Replay(target, drafter, Recording(takes), quiet=True).sweep(shapes.values())
    return {name: outcome.tau for name, outcome in zip(shapes, outcomes, strict=True)}
