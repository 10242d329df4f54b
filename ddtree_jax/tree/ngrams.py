"""A corpus's n-gram counts in a compact hash table, and the probabilities that they give."""

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int, UInt16

from ddtree_jax.tree.device import by_device

ORDER = 6
"""The longest n-gram that is counted."""

_WAYS = 4
_LEVEL_BITS, _FINGERPRINT_BITS = 5, 11
_TOP_LEVEL, _MOST_BUCKETS = 2**_LEVEL_BITS - 1, 2 ** (32 - _FINGERPRINT_BITS)
_LEVELS_PER_DOUBLING = 1.5
_BASE = np.uint32(0x9E3779B1)
# How many sightings of a history it takes to outweigh what the shorter history says.
_SMOOTHING = 4.0

Words = TypeVar("Words", np.ndarray, Array)
Documents = Iterable[tuple[np.ndarray, np.ndarray]]
"""Each document's tokens, and a mask of those in its completion."""


def _extend(key: Words, token: Words) -> Words:
    """The hash of an n-gram, from the hash of all but its last token. The empty one's is 0."""
    key = (key ^ (token + 1).astype(np.uint32)) * _BASE
    key = (key ^ key >> 15) * np.uint32(0x85EBCA6B)
    return key ^ key >> 13


def _place(key: Words, buckets: int) -> tuple[Words, Words]:
    """A key's bucket, and its fingerprint there."""
    bucket = (key >> _FINGERPRINT_BITS) % np.uint32(buckets)
    return bucket, key & np.uint32(2**_FINGERPRINT_BITS - 1)


def _tally(documents: Documents) -> tuple[np.ndarray, np.ndarray, int]:
    """The keys of the n-grams that end in a completion, their counts, and the tokens counted."""
    padded = [[np.pad(x, (ORDER, 0)) for x in (ids + 1, mask)] for ids, mask in documents]
    tokens, is_answer = map(np.concatenate, zip(*padded, strict=True))
    key, found = np.zeros(len(tokens), np.uint32), []
    for _ in range(ORDER):
        key = _extend(np.roll(key, 1), tokens - 1)
        found.append(np.unique(key[is_answer], return_counts=True))
    keys, counts = map(np.concatenate, zip(*found, strict=True))
    return keys, counts, int(is_answer.sum())


def _count_of(entries: np.ndarray) -> np.ndarray:
    return np.asarray(2 ** (((entries & _TOP_LEVEL) - 1.0) / _LEVELS_PER_DOUBLING))


class Counts(struct.PyTreeNode):
    """How often n-grams occur in a corpus, in two bytes for each.

    Attributes:
        table: A hash table. An entry is a fingerprint and the logarithm of a count; 0 is empty.
            About one absent n-gram in 500 matches another's fingerprint, which only wastes a node.
        total: How many tokens were counted.
    """

    table: UInt16[Array, "buckets ways"]
    total: Float[Array, ""]

    @classmethod
    def empty(cls, entries: int) -> "Counts":
        buckets = min(max(1, entries // _WAYS), _MOST_BUCKETS)
        return cls(jnp.zeros((buckets, _WAYS), jnp.uint16), jnp.float32(0))

    @classmethod
    def of(cls, documents: Documents, entries: int) -> "Counts":
        """Counts the n-grams that end in a completion, in a table of at most `entries`."""
        keys, counts, total = _tally(documents)
        return cls.empty(min(entries, _WAYS * len(keys)))._with(keys, counts, total)

    def plus(self, documents: Documents) -> "Counts":
        """These counts and those of more documents, in a table of the same size."""
        return self._with(*_tally(documents))

    def grown(self, entries: int) -> "Counts":
        """The same counts, in a table of up to `entries` if that is at least twice as large."""
        # A key's bucket is a remainder, so it finds its entry in whichever copy it falls into.
        copies = min(entries // _WAYS, _MOST_BUCKETS) // len(self.table)
        return self.replace(table=jnp.tile(self.table, (max(copies, 1), 1)))

    def _with(self, keys: np.ndarray, counts: np.ndarray, total: int) -> "Counts":
        """Adds n-grams. A full bucket keeps the frequent ones, then the new, then the short."""
        table, rounding = np.array(self.table), np.full(len(keys), 0.5, np.float32)
        bucket, fingerprint = _place(keys, len(table))
        if self.total:
            old = table[bucket]
            is_same = (old > 0) & (old >> _LEVEL_BITS == fingerprint[:, None])
            counts = counts + np.where(is_same, _count_of(old), 0).max(1)
            # Rounded at random, or a large count would never grow by small additions.
            random = np.random.default_rng(int(self.total))
            rounding[is_same.any(1)] = random.random(is_same.any(1).sum())
            number, way = np.nonzero(is_same)
            table[bucket[number], way] = 0
        level = np.minimum(1 + np.log2(counts) * _LEVELS_PER_DOUBLING + rounding, _TOP_LEVEL)
        touched = np.unique(bucket)
        entries = np.append(fingerprint << _LEVEL_BITS | level.astype(np.uint32), table[touched])
        bucket = np.append(bucket, touched.repeat(_WAYS))
        order = np.lexsort((_TOP_LEVEL - (entries & _TOP_LEVEL), bucket))
        first = np.searchsorted(bucket[order], touched)
        table[touched] = entries[order[first[:, None] + np.arange(_WAYS)]]
        return Counts(jnp.asarray(table), jnp.float32(self.total + total))

    def of_tokens(self, vocab_size: int) -> np.ndarray:
        """How often each token occurs."""
        tokens: np.ndarray = np.arange(vocab_size)
        keys = _extend(np.zeros_like(tokens, np.uint32), tokens)
        bucket, fingerprint = _place(keys, len(self.table))
        entries = np.asarray(self.table)[bucket]
        is_same = (entries > 0) & (entries >> _LEVEL_BITS == fingerprint[:, None])
        return np.asarray(np.where(is_same, _count_of(entries), 0).max(1))

    def is_sound(self) -> bool:
        table = self.table
        shaped = table.dtype == np.uint16 and table.shape[1:] == (_WAYS,) and len(table) > 0
        return bool(shaped and self.total.shape == () and self.total >= 0)

    def _count(self, key: Array) -> Array:
        table = jnp.asarray(self.table)
        bucket, fingerprint = _place(key, len(table))

        def apart(bucket: Array) -> Any:
            """Gathers in a loop of its own, so that a CPU can overlap its cache misses."""
            return lax.optimization_barrier(table[lax.optimization_barrier(bucket)])

        entries = by_device(bucket, other=apart, cuda=lambda at: table[at])
        mine = entries >> _LEVEL_BITS == fingerprint[..., None]
        levels = jnp.where(mine, entries & _TOP_LEVEL, 0)
        level = functools.reduce(jnp.maximum, jnp.unstack(levels, axis=-1)).astype(jnp.float32)
        return jnp.where(level > 0, jnp.exp2((level - 1) / _LEVELS_PER_DOUBLING), 0)

    def probabilities(
        self, history: Int[Array, "paths width"], tokens: Int[Array, "paths n"]
    ) -> Float[Array, "paths order n"]:
        """The smoothed probabilities of `tokens` after the last 0, 1, 2 ... of `history`."""
        keys = jnp.zeros((len(history), 1), jnp.uint32)
        for column in range(1 - ORDER, 0):
            keys = jnp.pad(_extend(keys, history[:, column, None]), [(0, 0), (1, 0)])
        joint = self._count(_extend(keys[..., None], tokens[:, None]))
        # Counts are rounded and may be missing, so a history's count can be less than the sum of
        # its continuations'.
        seen = jnp.maximum(self._count(keys), joint.sum(-1))[..., None]
        orders = [(joint[:, 0] + 0.5) / (self.total + 1)]
        for n in range(1, ORDER):
            orders.append((joint[:, n] + _SMOOTHING * orders[-1]) / (seen[:, n] + _SMOOTHING))
        return jnp.stack(orders, axis=1)
