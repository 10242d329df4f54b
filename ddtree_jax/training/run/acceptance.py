"""Measures the mean acceptance length (tau) on held-out answers, by replay."""

import operator
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.config import Metadata
from ddtree_jax.drafters.protocol import States
from ddtree_jax.evaluation.recorded.recording import RecordedAnswer, Recording
from ddtree_jax.evaluation.recorded.replay import Replay
from ddtree_jax.evaluation.statistics import Rounds
from ddtree_jax.ops.mesh import constrain
from ddtree_jax.targets.target import Target
from ddtree_jax.training.data.batches import Batch
from ddtree_jax.training.step import drafter_inputs, with_features
from ddtree_jax.tree import Shape


@jax.jit
def _states(target: Target, drafter: Drafter, batch: Batch) -> States:
    batch = with_features(target, drafter, batch)
    states = drafter.states(*drafter_inputs(target, drafter, batch, target.dtype))
    return jax.tree.map(lambda x: constrain(x, target.mesh), states)


def _recorded_answers(target: Target, drafter: Drafter, batch: Batch) -> Iterator[RecordedAnswer]:
    """Splits a batch into its answers: each run of consecutive anchors is one."""
    states = jax.device_get(_states(target, drafter, batch))
    columns = map(np.asarray, (batch.tokens, batch.starts, batch.anchors))
    for row, (tokens, starts, anchors) in enumerate(zip(*columns, strict=True)):
        used = np.flatnonzero(anchors >= 0)
        for run in np.split(used, np.flatnonzero(np.diff(anchors[used]) != 1) + 1):
            if len(run):
                first, last = anchors[run[[0, -1]]]
                own = jax.tree.map(operator.itemgetter((row, run)), states)
                yield RecordedAnswer(tokens[starts[first] : first], tokens[first : last + 2], own)


def held_out_rounds(
    target: Target, drafter: Drafter, batches: Iterable[Batch], shapes: Iterable[Shape]
) -> list[Rounds]:
    """Each shape's rounds. Every token that can be an anchor must be one in the batches."""
    bare = drafter.replace(metadata=Metadata(window=drafter.metadata.window))
    answers = tuple(each for batch in batches for each in _recorded_answers(target, bare, batch))
    outcomes = Replay(target, drafter, Recording(answers), quiet=True).sweep(shapes)
    return [Rounds(outcome.rounds) for outcome in outcomes]
