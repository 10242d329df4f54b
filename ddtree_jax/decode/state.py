"""Everything that a batch carries from round to round."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from ddtree_jax.decode.logprobs import ScoreCache
from ddtree_jax.decode.sampling import Sampling
from ddtree_jax.decode.sizing import Sizing
from ddtree_jax.drafters import Drafter
from ddtree_jax.layers.cache import ByPosition, each_cache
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
    """The tokens of each row, and what is known about them. It is replicated on every device.

    Attributes:
        tokens: The prompt, then the answer.
        length: How many tokens are in the caches. After the prefill, the root is the next one.
        given: How many tokens the prefill reads: the prompt, and any answer that was begun before.
        limit: The most new tokens.
        stop_ids: Padded with -1.
        status: A `Status`.
        rounds, predicted, verified: For each of `round_count` rounds, the tokens that it committed,
            the number that the drafter expected, and the draft nodes that it verified.
    """

    tokens: Int[Array, "rows capacity"]
    length: Int[Array, " rows"]
    prompt_length: Int[Array, " rows"]
    given: Int[Array, " rows"]
    limit: Int[Array, " rows"]
    stop_ids: Int[Array, "rows stops"]
    status: Int[Array, " rows"]
    rounds: Int[Array, "rows capacity"]
    predicted: Float[Array, "rows capacity"]
    verified: Int[Array, "rows capacity"]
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


class Caches(NamedTuple):
    """The fields of a `State` that grow with its tokens."""

    cache: LayerCaches
    drafter_cache: Any
    features: ByPosition | None
    scores: ScoreCache


class State(struct.PyTreeNode):
    """A batch in the middle of decoding.

    Attributes:
        cache: The target's KV cache.
        drafter_cache: The drafter's cache, which is empty if there is no drafter.
        features: For each cached token, the outputs of the target layers `kept_layers`.
        sizing: Chooses how much of each tree to verify. With None, all of it is.
    """

    sequences: Sequences
    sampling: Sampling
    cache: LayerCaches
    drafter_cache: Any
    features: ByPosition | None
    scores: ScoreCache
    kept_layers: tuple[int, ...] = struct.field(pytree_node=False)
    sizing: Sizing | None = None

    @property
    def rows(self) -> int:
        return self.sequences.tokens.shape[0]

    @property
    def capacity(self) -> int:
        return self.sequences.tokens.shape[1]

    @property
    def caches(self) -> Caches:
        return Caches(self.cache, self.drafter_cache, self.features, self.scores)


def capacity_for(tokens: int) -> int:
    """Rounds a length up to a power of two, so that few programs are compiled."""
    return max(_MIN_CAPACITY, 1 << (tokens - 1).bit_length())


def empty_caches(
    target: Target, drafter: Drafter | None, rows: int, capacity: int, kept_layers: tuple[int, ...]
) -> Caches:
    """The caches of rows that hold no tokens."""
    sizes = (rows, capacity, len(kept_layers), target.config.hidden_size)
    return Caches(
        target.empty_cache(rows, capacity),
        drafter.empty_cache(rows, capacity, target.dtype) if drafter else (),
        ByPosition.empty(*sizes, dtype=target.dtype) if kept_layers else None,
        ScoreCache.empty(rows, capacity, target.config.vocab_size),
    )


def with_own_caches(
    target: Target, drafter: Drafter | None, sequences: Sequences, sampling: Sampling
) -> State:
    """A batch in which each row has caches of its own, ready for `prefill`."""
    rows, capacity = sequences.tokens.shape
    caches = empty_caches(target, drafter, rows, capacity, ())
    return place(target, State(sequences, sampling, *caches, ()))


def place_caches(mesh: Mesh, caches: Caches) -> Caches:
    """Pins the shardings of some caches. Those that the host reads are replicated."""
    cache, drafter_cache = each_cache(lambda cache: cache.place(mesh), caches[:2])
    features, scores = jax.tree.map(lambda x: constrain(x, mesh), caches[2:])
    return Caches(cache, drafter_cache, features, scores)


def place(target: Target, state: State) -> State:
    """Pins a state's shardings, so that a function's result can be its next argument."""
    small = (state.sequences, state.sampling, state.sizing)
    sequences, sampling, sizing = jax.tree.map(lambda x: constrain(x, target.mesh), small)
    caches = place_caches(target.mesh, state.caches)
    return State(sequences, sampling, *caches, state.kept_layers, sizing)
