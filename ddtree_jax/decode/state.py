"""Everything that a batch carries from round to round. None of it depends on the budget."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ddtree_jax.decode.logprobs import ScoreCache
from ddtree_jax.decode.sampling import Sampling, Stages
from ddtree_jax.drafters import Drafter
from ddtree_jax.layers.cache import ByPosition, Cache, each_cache, with_length
from ddtree_jax.ops.mesh import constrain
from ddtree_jax.targets.target import LayerCaches, Target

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

    def resize(self, capacity: int) -> "Sequences":
        long = {"tokens": self.tokens, "rounds": self.rounds, "predicted": self.predicted}
        return self.replace(**{name: with_length(x, capacity, 1) for name, x in long.items()})


class State(struct.PyTreeNode):
    """A batch in the middle of decoding.

    Attributes:
        cache: The target's.
        drafter_cache: Empty without a drafter.
        features: For each cached token, the outputs of the target layers `kept_layers`.
    """

    sequences: Sequences
    sampling: Sampling
    cache: LayerCaches
    drafter_cache: Any
    features: ByPosition | None
    scores: ScoreCache
    kept_layers: tuple[int, ...] = struct.field(pytree_node=False)

    @property
    def rows(self) -> int:
        return self.sequences.tokens.shape[0]

    @property
    def capacity(self) -> int:
        return self.sequences.tokens.shape[1]

    @property
    def memory(self) -> tuple[Any, Any, Any]:
        """All that reading a row's tokens has left behind, whatever its request's settings."""
        return self.cache, self.drafter_cache, self.features

    def staged(self, stages: Stages) -> "State":
        return self.replace(sampling=self.sampling.replace(stages=stages))


def capacity_for(tokens: int) -> int:
    """Lengths are bucketed, so that few programs are compiled."""
    return max(_MIN_CAPACITY, 1 << (tokens - 1).bit_length())


def allocate(
    target: Target,
    drafter: Drafter | None,
    columns: dict[str, Any],
    sampling: Sampling,
    kept_layers: tuple[int, ...],
) -> State:
    """Rows that are ready for `prefill`. `columns` are what a request gives of `Sequences`."""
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
    sizes = (rows, capacity, len(kept_layers), target.config.hidden_size)
    state = State(
        sequences,
        sampling,
        cache=target.empty_cache(rows, capacity),
        drafter_cache=drafter.empty_cache(rows, capacity, target.dtype) if drafter else (),
        features=ByPosition.empty(*sizes, dtype=target.dtype) if kept_layers else None,
        scores=ScoreCache.empty(rows, capacity, target.config.vocab_size),
        kept_layers=kept_layers,
    )
    return place(target, state)


def _small(state: State) -> tuple[Sequences, Sampling]:
    return state.sequences, state.sampling


def _caches(state: State) -> tuple[Any, Any, Any, Any]:
    return state.cache, state.drafter_cache, state.features, state.scores


def place(target: Target, state: State) -> State:
    """Pins a state's shardings, so that a function's result can be its next argument."""
    for_the_host = (*_small(state), state.features, state.scores)
    sequences, sampling, *kept = jax.tree.map(lambda x: constrain(x, target.mesh), for_the_host)
    cache, drafter_cache = each_cache(lambda c: c.place(target.mesh), _caches(state)[:2])
    return State(sequences, sampling, cache, drafter_cache, kept[0], kept[1], state.kept_layers)


def take_rows(target: Target, state: State, rows: Int[Array, " rows"], capacity: int) -> State:
    """A batch of these rows, where -1 is an idle one. `capacity` must hold each row's tokens."""
    taken = jnp.maximum(rows, 0)
    sequences, sampling = jax.tree.map(lambda x: x[taken], _small(state))
    caches = each_cache(lambda cache: cache.take_rows(taken).resize(capacity), _caches(state))
    state = State(sequences.resize(capacity), sampling, *caches, state.kept_layers)
    return release(target, state, rows < 0)


def put_rows(target: Target, state: State, rows: Int[Array, " rows"], new: State) -> State:
    """Replaces `rows` with those of `new`, of the same capacity. One past the last is left out."""
    new = new.staged(state.sampling.stages)
    sequences, sampling = jax.tree.map(
        lambda x, other: x.at[rows].set(other, mode="drop"), _small(state), _small(new)
    )
    caches = each_cache(lambda c, other: c.put_rows(rows, other), _caches(state), _caches(new))
    return place(target, State(sequences, sampling, *caches, state.kept_layers))


def memory_of(target: Target, state: State, row: Int[Array, "1"], capacity: int) -> Any:
    """One row's `memory`."""
    return each_cache(lambda c: c.take_rows(row).resize(capacity).place(target.mesh), state.memory)


def rewinds(memory: Any, held: Int[Array, "1"]) -> Bool[Array, ""]:
    """Whether a row that holds so many tokens can go back to any fewer."""
    each = each_cache(lambda cache: cache.reusable(held, jnp.ones_like(held)), memory)
    return jnp.stack(jax.tree.leaves(each)).all()


def recall(
    target: Target, state: State, row: Int[Array, "1"], memory: Any, length: Int[Array, "1"]
) -> State:
    """A row that has yet to be prefilled, with its first `length` tokens from another's memory."""

    def put(cache: Cache, other: Cache) -> Cache:
        return cache.put_rows(row, other.keep_prefix(length).resize(state.capacity))

    cache, drafter_cache, features = each_cache(put, state.memory, memory)
    sequences = state.sequences.replace(length=state.sequences.length.at[row].set(length))
    changes = {"cache": cache, "drafter_cache": drafter_cache, "features": features}
    return place(target, state.replace(sequences=sequences, **changes))


def release(target: Target, state: State, rows: Bool[Array, " rows"]) -> State:
    """Makes rows idle."""
    status = jnp.where(rows, Status.IDLE, state.sequences.status)
    return place(target, state.replace(sequences=state.sequences.replace(status=status)))
