"""Kinds that are unlike DFlash in the ways that the protocol must allow."""

import jax
import jax.numpy as jnp

from ddtree_jax.drafters import Drafter, Prediction
from ddtree_jax.layers import ByPosition, Head, Linear
from ddtree_jax.tree import PathScorer


class AfterTheLastToken(PathScorer):
    states: jax.Array

    def __call__(self, draft, slot, paths):
        table, head = draft.weights
        return jnp.arange(head.size), head(self.states[slot] + table[paths[:, -1]])


class Markov(Drafter):
    """A trained head of its own, which scores the whole vocabulary after each path, as DSpark's."""

    slots: jax.Array
    table: jax.Array
    mix: Linear
    output: Linear

    @classmethod
    def declare(cls, config, scope):
        hidden, vocab = config.hidden_size, config.vocab_size
        return cls(
            scope.tensor("slots", config.block_size - 1, 16),
            scope.tensor("table", vocab, 16),
            Linear.declare(scope / "mix", 16, hidden),
            Linear.declare(scope / "output", vocab, 16, bias=True),
        )

    def __call__(self, target, cache, anchors):
        return self.mix(cache.at(anchors.position - 1)) + self.slots

    def head(self, target):
        return Head(self.output)

    def read_out(self, target, states, blank):
        weights = (self.table, self.head(target))
        return blank.replace(selector=AfterTheLastToken(states), weights=weights)

    def predict(self, target, cache, anchors, path):
        states = self.states(target, cache, anchors) + self.table[path[..., :-1]]
        return Prediction(states, self.head(target))


class Copies(PathScorer):
    tokens: jax.Array
    found: jax.Array

    def __call__(self, draft, slot, paths):
        tokens = jnp.stack([jnp.where(self.found[slot], self.tokens[slot], -1), -1])
        return jnp.tile(tokens, (len(paths), 1)), jnp.tile(jnp.array([2.0, 0]), (len(paths), 1))


class Lookup(Drafter):
    """No weights, no features and no logits: what followed the root the first time."""

    @classmethod
    def declare(cls, config, scope):
        return cls()

    def empty_cache(self, rows, capacity, dtype):
        return {"text": ByPosition.empty(rows, capacity, dtype=jnp.int32)}

    def commit(self, target, cache, committed):
        assert committed.features.shape[2] == 0
        return {"text": cache["text"].commit(committed.tokens, committed.path)}

    def __call__(self, target, cache, anchors):
        places = jnp.arange(64)
        text = cache["text"].at(jnp.broadcast_to(places, (*anchors.root.shape, 64)))
        match = (text == anchors.root[..., None]) & (places < anchors.position[..., None])
        following = match.argmax(-1)[..., None] + 1 + jnp.arange(anchors.slots)
        found = match.any(-1)[..., None] & (following < anchors.position[..., None])
        return {"tokens": cache["text"].at(following), "found": found}

    def read_out(self, target, states, blank):
        return blank.replace(selector=Copies(**states))


class Peeking(Drafter):
    """Reads the features of the root and beyond, which only training and replay hold."""

    @classmethod
    def declare(cls, config, scope):
        return cls()

    def __call__(self, target, cache, anchors):
        return cache.at(anchors.position[..., None] + jnp.arange(anchors.slots))[..., 0, :]


class Flat(Peeking):
    def __call__(self, target, cache, anchors):
        return cache.at(anchors.position - 1)[:, 0, 0]


class Bare(Peeking):
    def empty_cache(self, rows, capacity, dtype):
        return jnp.zeros((rows, capacity))
