"""Everything that a batch carries from round to round. None of it depends on the budget."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ddtree_jax.decode.request import MAX_STOP_IDS, Job, Prompt, Request, prepare
from ddtree_jax.decode.sampling import Sampling
from ddtree_jax.errors import InputError
from ddtree_jax.models.drafter import Context, Drafter
from ddtree_jax.models.mesh import constrain, constrain_cache, replicate
from ddtree_jax.models.target import Cache, Target

_MIN_CAPACITY = 512


class Status(enum.IntEnum):
    IDLE = 0
    PREFILLING = 1
    RUNNING = 2
    STOP = 3
    LENGTH = 4
    NOT_FINITE = 5
    IMPOSSIBLE = 16  # plus the index of the rule that the row's tree broke


class Sequences(struct.PyTreeNode):
    """The tokens of each row, and what is known about them. Small, and whole on every device.

    Attributes:
        tokens: The prompt, then the answer.
        length: How many tokens are in the caches. After the prefill, the root is the next one.
        limit: The most new tokens.
        stop_ids: Padded with -1.
        status: A `Status`.
        rounds, predicted: For each of `round_count` rounds, the tokens that it committed and
            the number that the drafter expected.
    """

    tokens: Int[Array, "rows capacity"]
    length: Int[Array, " rows"]
    prompt_length: Int[Array, " rows"]
    limit: Int[Array, " rows"]
    stop_ids: Int[Array, "rows stops"]
    status: Int[Array, " rows"]
    rounds: Int[Array, "rows capacity"]
    predicted: Float[Array, "rows capacity"]
    round_count: Int[Array, " rows"]

    @property
    def running(self) -> Bool[Array, " rows"]:
        return self.status == Status.RUNNING

    @property
    def root(self) -> Int[Array, " rows"]:
        return jnp.take_along_axis(self.tokens, self.length[:, None], axis=1)[:, 0]

    @property
    def generated(self) -> Int[Array, " rows"]:
        """How many new tokens a prefilled row has, the root included."""
        return self.length + 1 - self.prompt_length

    def answer(self, row: int) -> list[int]:
        """A row's new tokens, on the host."""
        first, last = int(self.prompt_length[row]), int(self.length[row])
        return list(np.asarray(self.tokens)[row, first : last + 1].tolist())


class State(struct.PyTreeNode):
    """A batch in the middle of decoding.

    Attributes:
        cache: The target's.
        context: The drafter's; empty without one.
        features: For each cached token, the outputs of the target layers `kept_layers`.
    """

    sequences: Sequences
    sampling: Sampling
    cache: Cache
    context: Context
    features: Float[Array, "rows capacity layers hidden"] | None
    kept_layers: tuple[int, ...] = struct.field(pytree_node=False)

    @property
    def rows(self) -> int:
        return self.sequences.tokens.shape[0]

    @property
    def capacity(self) -> int:
        return self.sequences.tokens.shape[1]


def capacity_for(tokens: int) -> int:
    """Lengths are bucketed, so that few programs are compiled."""
    return max(_MIN_CAPACITY, 1 << (tokens - 1).bit_length())


def new_state(
    target: Target, drafter: Drafter | None, requests: Sequence[Request | Prompt]
) -> State:
    """A batch with a row for each request, ready for `prefill`. Runs on the host."""
    jobs = [prepare(target, r if isinstance(r, Request) else Request(r)) for r in requests]
    if any(job.is_guided for job in jobs):
        raise InputError("a constraint or a limit on reasoning needs the host; use dd.Engine")
    return state_of(target, drafter, jobs, capacity_for(max(job.size for job in jobs)))


def state_of(
    target: Target,
    drafter: Drafter | None,
    jobs: Sequence[Job],
    capacity: int,
    kept_layers: tuple[int, ...] = (),
) -> State:
    def padded(lists: Sequence[Sequence[int]], width: int, fill: int) -> np.ndarray:
        return np.array([[*ids, *[fill] * (width - len(ids))] for ids in lists], np.int32)

    columns = {
        "tokens": padded([job.prompt_ids for job in jobs], capacity, 0),
        "prompt_length": np.array([len(job.prompt_ids) for job in jobs], np.int32),
        "limit": np.array([job.limit for job in jobs], np.int32),
        "stop_ids": padded([job.stop_ids for job in jobs], MAX_STOP_IDS, -1),
    }
    return _allocate(
        target, drafter, *replicate((columns, Sampling.of(jobs)), target.mesh), kept_layers
    )


@functools.partial(jax.jit, static_argnames="kept_layers")
def _allocate(
    target: Target,
    drafter: Drafter | None,
    columns: dict[str, Any],
    sampling: Sampling,
    kept_layers: tuple[int, ...],
) -> State:
    rows, capacity = columns["tokens"].shape
    sequences = Sequences(
        **columns,
        length=jnp.zeros(rows, jnp.int32),
        # The enum itself would make a weak type, and every program would compile twice.
        status=jnp.full(rows, Status.PREFILLING.value, jnp.int32),
        rounds=jnp.zeros((rows, capacity), jnp.int32),
        predicted=jnp.zeros((rows, capacity), jnp.float32),
        round_count=jnp.zeros(rows, jnp.int32),
    )
    features = (rows, capacity, len(kept_layers), target.config.hidden_size)
    state = State(
        sequences,
        sampling,
        cache=target.empty_cache(rows, capacity),
        context=drafter.empty_context(rows, capacity, target.dtype) if drafter else (),
        features=jnp.zeros(features, target.dtype) if kept_layers else None,
        kept_layers=kept_layers,
    )
    return place(target, state)


def place(target: Target, state: State) -> State:
    """Pins a state's shardings, so that a function's result can be its next argument."""
    small = (state.sequences, state.sampling, state.features)
    sequences, sampling, features = jax.tree.map(lambda x: constrain(x, target.mesh), small)
    cache, context = constrain_cache((state.cache, state.context), target.mesh)
    return State(sequences, sampling, cache, context, features, state.kept_layers)


def resize(
    target: Target,
    drafter: Drafter | None,
    state: State,
    kept_rows: Int[Array, " rows"],
    capacity: int,
) -> State:
    """A batch of the rows `kept_rows`, where -1 is an idle row, with at least its old capacity."""
    rows = len(kept_rows)
    columns = {
        "tokens": jnp.zeros((rows, capacity), jnp.int32),
        "prompt_length": kept_rows,
        "limit": kept_rows,
        "stop_ids": jnp.zeros((rows, MAX_STOP_IDS), jnp.int32),
    }
    taken = jax.tree.map(lambda x: x[jnp.maximum(kept_rows, 0)], state)
    empty = _allocate(target, drafter, columns, taken.sampling, state.kept_layers)
    state = jax.tree.map(
        lambda new, old: new.at[tuple(map(slice, old.shape))].set(old), empty, taken
    )
    return release(target, state, kept_rows < 0)


def insert(target: Target, state: State, row: Int[Array, ""], single: State) -> State:
    """Replaces a row with the only row of another state of the same capacity."""
    single = single.replace(sampling=single.sampling.replace(stages=state.sampling.stages))
    return place(target, jax.tree.map(lambda x, new: x.at[row].set(new[0]), state, single))


def release(target: Target, state: State, rows: Bool[Array, " rows"]) -> State:
    """Makes rows idle."""
    status = jnp.where(rows, Status.IDLE, state.sequences.status)
    return place(target, state.replace(sequences=state.sequences.replace(status=status)))
