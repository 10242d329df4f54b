"""The anchors of a recording, a chunk at a time, and the draft that decoding would see at each."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.protocol import States
from ddtree_jax.evaluation.recording import Take
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import Draft
from ddtree_jax.tree.draft import recent
from ddtree_jax.tree.noise import Noise

CHUNK = 64
_LENGTH_STEP = 256


class Chunk(NamedTuple):
    """A row for each of `CHUNK` anchors.

    Attributes:
        tokens: The prompt and the whole answer; the root is at `root_at`.
        position: How many tokens the answer has up to and with the root.
        future: The tokens after the root, padded with -1. One more than there are slots.
    """

    tokens: Int[Array, "anchors length"]
    root_at: Int[Array, " anchors"]
    position: Int[Array, " anchors"]
    states: States
    future: Int[Array, "anchors slots_plus_1"]
    noise: Noise | None

    def drafts(self, target: Target, drafter: Drafter, slots: int | None = None) -> Draft:
        context = jax.vmap(recent)(self.tokens, self.root_at)
        slots = min(slots or drafter.depth, drafter.depth)
        states = jax.tree.map(lambda x: x[:, :slots], self.states)
        return drafter.read_out(
            target, states, Draft.blank(context, self.position, slots, self.noise)
        )


class Chunks(Sequence[Chunk]):
    """Every `stride`-th anchor of some answers, in their order. The last chunk repeats its end."""

    def __init__(self, takes: Sequence[Take], stride: int = 1) -> None:
        self._takes = takes
        places = [(n, at) for n, take in enumerate(takes) for at in range(take.anchors)]
        self._places = np.array(places[::stride], np.int32).reshape(-1, 2)
        self._prompt_lengths = np.array([len(take.prompt_ids) for take in takes], np.int32)
        rows = [[*take.prompt_ids, *take.token_ids] for take in takes]
        self._slots = jax.tree.leaves(takes[0].hidden)[0].shape[1]
        length = max(map(len, rows)) + self._slots
        length += -length % _LENGTH_STEP
        self._tokens = np.array([row + [-1] * (length - len(row)) for row in rows], np.int32)
        self._keys = np.array([take.key for take in takes], np.uint32)
        self._temperatures = np.array([take.temperature for take in takes], np.float32)

    def __len__(self) -> int:
        return -(-len(self._places) // CHUNK)

    def __getitem__(self, chunk: Any) -> Any:
        if not 0 <= chunk < len(self):
            raise IndexError(chunk)
        take, at = self._places.take(chunk * CHUNK + np.arange(CHUNK), axis=0, mode="clip").T
        index, noise = self._prompt_lengths[take] + at, None
        if self._temperatures.any():
            noise = Noise(self._keys[take], self._temperatures[take])
        each = (
            jax.tree.map(itemgetter(a), self._takes[n].hidden)
            for n, a in zip(take, at, strict=True)
        )
        states = jax.tree.map(lambda *x: np.stack(x), *each)
        future = self._tokens[take[:, None], index[:, None] + 1 + np.arange(self._slots + 1)]
        return Chunk(self._tokens[take], index, at + 1, states, future, noise)

    def anchors_in(self, chunk: int) -> int:
        return min(CHUNK, len(self._places) - chunk * CHUNK)

    def join(self, chunks: Sequence[Any]) -> Any:
        """From a result for each chunk to one with a row for each anchor, on the host."""
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(self._places)], *chunks)
