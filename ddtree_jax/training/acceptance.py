"""Acceptance length on held-out answers, by replay."""

import operator
from collections.abc import Iterable, Iterator, Mapping

import jax
import numpy as np

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.protocol import States
from ddtree_jax.evaluation.recording import Recording, Take
from ddtree_jax.evaluation.replay import Replay
from ddtree_jax.ops.mesh import constrain
from ddtree_jax.targets.target import Target
from ddtree_jax.training.batches import Batch
from ddtree_jax.training.step import drafter_inputs, with_features
from ddtree_jax.tree import Shape


@jax.jit
def _states(target: Target, drafter: Drafter, batch: Batch) -> States:
    batch = with_features(target, drafter, batch)
    states = drafter.states(*drafter_inputs(target, drafter, batch, target.dtype))
    return jax.tree.map(lambda x: constrain(x, target.mesh), states)


def _takes(target: Target, drafter: Drafter, batch: Batch) -> Iterator[Take]:
    """Each run of successive anchors is one answer."""
    states = jax.device_get(_states(target, drafter, batch))
    columns = map(np.asarray, (batch.tokens, batch.starts, batch.anchors))
    for row, (tokens, starts, anchors) in enumerate(zip(*columns, strict=True)):
        used = np.flatnonzero(anchors >= 0)
        for run in np.split(used, np.flatnonzero(np.diff(anchors[used]) != 1) + 1):
            if len(run):
                first, last = anchors[run[[0, -1]]]
                own = jax.tree.map(operator.itemgetter((row, run)), states)
                yield Take(tokens[starts[first] : first], tokens[first : last + 2], own)


def acceptance_lengths(
    target: Target, drafter: Drafter, batches: Iterable[Batch], shapes: Mapping[str, Shape]
) -> dict[str, float]:
    """Tokens over rounds, for batches that have every possible anchor."""
    takes = tuple(take for batch in batches for take in _takes(target, drafter, batch))
    outcomes = Replay(target, drafter, Recording(takes), quiet=True).sweep(shapes.values())
    return {name: outcome.tau for name, outcome in zip(shapes, outcomes, strict=True)}
